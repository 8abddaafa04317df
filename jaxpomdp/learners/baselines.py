"""The usual methods to compare with. Like the paper's, they treat the run as one stream with no episodes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp import simplex
from jaxpomdp.learners.settings import Setting, setting
from jaxpomdp.numerics.indexing import PerLearner, PerPair, largest, one_hot, pair_mask, pick, row_of, sum_along
from jaxpomdp.protocols import Actor, BlockLearner, Transition


def _epsilon_greedy(values: Array, exploration: Setting, axis: int) -> Array:
    best = (values == largest(values, axis)).astype(values.dtype)
    return (1 - exploration) * best / sum_along(best, axis) + exploration / values.shape[axis]


def _value_of(table: PerPair, transition: Transition) -> PerLearner:
    return pick(
        table.reshape(-1, *table.shape[2:]), jnp.asarray(transition.message * table.shape[1] + transition.action)
    )


class QState(NamedTuple):
    value: PerPair


class SarsaState(NamedTuple):
    value: PerPair
    trace: PerPair
    owed: PerLearner  # r - Q(m, a) of the last step, whose update waits for the next action.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ActionValues(BlockLearner):
    """Acts ε-greedily, with ties split evenly. That is also the policy it reports."""

    step_size: Setting = setting(0.01, high=1)
    discount: Setting = setting(0.95, high=1)
    exploration: Setting = setting(0.1, high=1)

    def actor(self, state: QState | SarsaState) -> Actor:
        return lambda bits, m: simplex.draw(_epsilon_greedy(row_of(state.value, m), self.exploration, 0), bits[0])

    def policy(self, state: QState | SarsaState) -> PerPair:
        return _epsilon_greedy(state.value, self.exploration, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QLearning(_ActionValues):
    """Q(m, a) ← Q(m, a) + α [r + γ max Q(m', ·) - Q(m, a)] (Watkins 1989)."""

    fusable = True

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> QState:
        return QState(jnp.zeros((num_messages, num_actions, *learners), jnp.float32))

    def update(self, state: QState, transition: Transition) -> QState:
        ahead = row_of(state.value, jnp.asarray(transition.next_message)).max(axis=0)
        error = transition.reward + self.discount * ahead - _value_of(state.value, transition)
        visited = pair_mask(state.value, transition.message, transition.action)
        return QState(state.value + jnp.where(visited, self.step_size * error, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sarsa(_ActionValues):
    """Sarsa(λ) with replacing traces: Q ← Q + α e [r + γ Q(m', a') - Q(m, a)] (Singh and Sutton 1996)."""

    fusable = True

    trace_decay: Setting = setting(0.9, high=1)  # λ

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> SarsaState:
        zeros = jnp.zeros((num_messages, num_actions, *learners), jnp.float32)
        return SarsaState(zeros, zeros, zeros[0, 0])

    def update(self, state: SarsaState, transition: Transition) -> SarsaState:
        error = state.owed + self.discount * _value_of(state.value, transition)
        value = state.value + self.step_size * error * state.trace
        visited = pair_mask(value, transition.message, transition.action)
        trace = jnp.where(visited, 1, self.discount * self.trace_decay * state.trace)
        return SarsaState(value, trace, transition.reward - _value_of(value, transition))


class OlpomdpState(NamedTuple):
    logits: PerPair
    trace: PerPair
    baseline: PerLearner
    weight: PerLearner  # Of the baseline's average so far, so that it starts at the first reward and not at 0.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Olpomdp(BlockLearner):
    """A softmax policy with z ← β z + ∇ log π(a | m) and θ ← θ + α (r - b) z (Baxter, Bartlett and Weaver 2001).

    The baseline b is a moving average of the rewards, this step's included.
    """

    fusable = True

    step_size: Setting = setting(0.01)
    trace_decay: Setting = setting(0.9, high=1)  # β
    baseline_rate: Setting = setting(1e-3, high=1)

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> OlpomdpState:
        zeros = jnp.zeros((num_messages, num_actions, *learners), jnp.float32)
        return OlpomdpState(zeros, zeros, zeros[0, 0], zeros[0, 0])

    def actor(self, state: OlpomdpState) -> Actor:
        return lambda bits, message: simplex.draw(jax.nn.softmax(row_of(state.logits, message), axis=0), bits[0])

    def update(self, state: OlpomdpState, transition: Transition) -> OlpomdpState:
        messages, actions, *_ = state.logits.shape
        message, action = jnp.asarray(transition.message), jnp.asarray(transition.action)
        score = one_hot(action, actions) - jax.nn.softmax(row_of(state.logits, message), axis=0)
        trace = self.trace_decay * state.trace + jnp.where(one_hot(message, messages)[:, None], score, 0)
        weight = (1 - self.baseline_rate) * state.weight + 1
        baseline = state.baseline + (transition.reward - state.baseline) / weight
        logits = state.logits + self.step_size * (transition.reward - baseline) * trace
        return OlpomdpState(logits, trace, baseline, weight)

    def policy(self, state: OlpomdpState) -> PerPair:
        return jax.nn.softmax(state.logits, axis=1)
