"""The paper's two algorithms, as printed: no forgetting, no floor, a fixed ε, and γ = 1 - K(m)^(-1/4)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpomdp import estimators, schedules, simplex
from jaxpomdp.estimators import Estimate
from jaxpomdp.learners.built_in import BuiltIn, Setting, setting
from jaxpomdp.numerics.indexing import PerLearner, PerPair, one_hot, pair_mask, row_of, sum_along, where
from jaxpomdp.numerics.sums import CompensatedSum, Sums
from jaxpomdp.numerics.xla import if_any, own_loop
from jaxpomdp.protocols import Transition

OWED_STEPS = 256


class OnlineState(NamedTuple):
    policy: PerPair
    estimate: Estimate
    discount: Array  # γ, as [message, 1]. It is kept since only the message seen changes its own.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Online(BuiltIn):
    """Equation 12: at every step, π(· | m) ← projection of π(· | m) + ε [Q(m, ·) - V(m)] for the message seen.

    Args:
        step_size: ε. It multiplies a reward, so a good value depends on the model.
    """

    revision = 2

    step_size: Setting = setting(1e-3)

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> OnlineState:
        estimate = estimators.init(num_messages, num_actions, learners)
        return OnlineState(self.uniform(*estimate.trace.shape), estimate, estimate.trace[:, :1])

    def _updated(self, state: OnlineState, transition: Transition) -> OnlineState:
        message, policy = jnp.asarray(transition.message), state.policy
        seen, visited = one_hot(message, len(policy))[:, None], pair_mask(policy, message, transition.action)
        visits = state.estimate.sums.visits.owing(visited)
        counts = own_loop(lambda: row_of(visits.value, message) + row_of(visits.rest, message))
        discount = jnp.where(seen, own_loop(lambda: schedules.discount(sum_along(counts, 0))), state.discount)
        estimate = estimators.fold_step(state.estimate, transition, discount, self.episodic, CompensatedSum.owing)
        estimate = estimate._replace(sums=_settled(estimate.sums))

        old = row_of(policy, message)  # Outside the loop below, so that it is the row that `act` has looked up.

        def moved() -> Array:
            row = jax.tree.map(lambda sums: row_of(sums, message) if sums.ndim > message.ndim else sums, estimate)
            # The projection ignores a constant added to the row, so V(m) need not be taken off.
            return old + self.step_size * (row.centred_returns / jnp.maximum(counts, 1))

        points, offered = own_loop(moved), self.offered_row(policy.shape, message)
        points = points if offered is True else jnp.where(offered, points, -1e30)
        row = own_loop(lambda: simplex.project(points, axis=0))
        return OnlineState(jnp.where(seen, row, policy), estimate, discount)

    def start_from(self, state: OnlineState, policy: PerPair, steps: PerLearner) -> OnlineState:
        return state._replace(policy=policy)

    def estimates(self, state: OnlineState) -> dict[str, Array]:
        return _estimates(state.estimate)

    def policy(self, state: OnlineState) -> PerPair:
        return state.policy


def _settled(sums: Sums) -> Sums:
    """With what they owe added in, every so many steps."""
    due = sums.steps.rest >= OWED_STEPS
    return if_any(due, lambda sums: where(due, Sums(*(own.plus(0) for own in sums)), sums), sums)


class BatchState(NamedTuple):
    policy: PerPair
    estimate: Estimate
    squares: CompensatedSum  # Of the rewards less the estimate's offset.
    stopped: Bool[Array, "*learners"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch(BuiltIn):
    """Hold π for `period` steps, estimate Q and V afresh, and mix in the greedy policy with weight ε (equation 10).

    It stops for good once no Q(m, a) - V(m) is positive (equation 11). Estimates are never exactly 0, so "positive"
    means above `tolerance` standard deviations of the reward.

    `update` takes one transition or a block of them. `sweep` gives it blocks of 100, which rounds the period up.

    Args:
        step_size: ε.
        period: the steps between two improvements.
        tolerance: in standard deviations of the reward.
    """

    step_size: Setting = setting(0.05, high=1)
    period: Setting = setting(10_000, low=1)
    tolerance: Setting = setting(1e-3)

    def block_size(self, num_messages: int, num_actions: int) -> int:
        return 100

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> BatchState:
        estimate = estimators.init(num_messages, num_actions, learners)
        return BatchState(
            self.uniform(*estimate.trace.shape), estimate, CompensatedSum.zeros(learners), jnp.zeros(learners, bool)
        )

    def _updated(self, state: BatchState, transition: Transition) -> BatchState:
        if jnp.ndim(transition.reward) > state.stopped.ndim:
            estimate = estimators.fold_steps(state.estimate, transition, self.episodic)
            squares = sum_along((transition.reward - estimate.offset) ** 2, 0)[0]
        else:
            estimate = estimators.fold_step(state.estimate, transition, None, self.episodic)
            squares = (transition.reward - estimate.offset) ** 2
        state, due = (
            state._replace(estimate=estimate, squares=state.squares.plus(squares)),
            estimate.sums.steps.total >= self.period,
        )
        return if_any(due, lambda state: where(due, self._improve(state), state), state)

    def _improve(self, state: BatchState) -> BatchState:
        estimate, actions = state.estimate, state.policy.shape[1]
        tried = estimate.visits > 0
        advantage = jnp.where(tried, estimate.advantage, -jnp.inf)
        spread = _deviation(estimate, state.squares, self.episodic)
        # While no reward has differed from another, nothing has been learned, and the test says nothing.
        stopped = state.stopped | (advantage.max(axis=(0, 1)) <= self.tolerance * spread) & (spread > 0)
        greedy = jnp.moveaxis(one_hot(advantage.argmax(axis=1), actions), 0, 1)
        moves = tried.any(axis=1, keepdims=True) & ~stopped & (spread > 0)
        policy = jnp.where(moves, state.policy + self.step_size * (greedy - state.policy), state.policy)
        return jax.tree.map(jnp.zeros_like, state)._replace(policy=policy, stopped=stopped)

    def start_from(self, state: BatchState, policy: PerPair, steps: PerLearner) -> BatchState:
        return state._replace(policy=policy)

    def estimates(self, state: BatchState) -> dict[str, Array]:
        return _estimates(state.estimate)

    def policy(self, state: BatchState) -> PerPair:
        return state.policy


def _estimates(estimate: Estimate) -> dict[str, Array]:
    horizon = 1 / (1 - schedules.discount(estimate.visits.sum(axis=1)))  # One for each message.
    return {"V": estimate.message_value, "Q": estimate.action_value, "horizon": horizon}


def _deviation(estimate: Estimate, squares: CompensatedSum, episodic: bool) -> PerLearner:
    steps = jnp.maximum(estimate.sums.steps.value, 1)
    mean = 0 if episodic else estimate.sums.reward.value / steps  # In an episode, even a steady reward tells something.
    return jnp.sqrt(jnp.maximum(squares.value / steps - mean**2, 0))
