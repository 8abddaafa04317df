"""From a block's returns to the gradient, and the baselines V and R that it needs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp.learners.default.returns import BlockSums
from jaxpomdp.learners.default.window import Clock, Recent, no_terms
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, ratio_or_zero, sum_along, table_sum

PerHorizonAndPair = Float[Array, "horizons messages actions *learners"]
LARGEST = 1e14  # Of an entry of the gradient. Its square, summed over a window and a table, still fits in float32.


class CriticState(NamedTuple):
    mean_reward: PerLearner  # R. It stays 0 under an episodic objective.
    value: PerMessage  # V
    action_value: PerPair  # Q, which can be recorded. Learning does not need it.
    visits: Recent  # Of each message.
    unit: PerLearner  # The size of the first rewards. Gradients are in this unit, so that their squares fit in float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Critic:
    """Estimates the paper's gradient P(m) [Q(m, a) - V(m)] from one block, for each horizon.

    Let X sum a pair's returns less V(m), and let w = π / μ. With Y = Σ_a w X,
        z = (X - μ Y) / √μ.
    Dividing by √μ gives rare and common actions equal noise. With N a message's visits, the baselines for the next
    block are this one's means:
        V ← V + Y / (N + 1),    R ← R + mean(w (r - R)).
    """

    def init(self, policy: PerPair) -> CriticState:
        table = jnp.zeros_like(policy)
        return CriticState(table[0, 0], table[:, 0], table, no_terms(table[:, 0]), table[0, 0])

    def counted(self, state: CriticState, sums: BlockSums, clock: Clock) -> CriticState:
        return state._replace(
            visits=clock.plus(state.visits, sum_along(sums.visits, 1)[:, 0]),
            unit=jnp.where(state.unit == 0, table_sum(jnp.abs(sums.rewards)), state.unit),
        )

    def gradients(
        self, state: CriticState, sums: BlockSums, late: PerPair, behaviour: PerPair, weights: PerPair
    ) -> PerHorizonAndPair:
        """z for the shortest horizon, and then what each longer one adds. `late` is the trace's part of the longest."""
        excess = _increments(state, sums)
        is_longest = (jnp.arange(len(excess)) == len(excess) - 1).reshape(-1, *(1,) * late.ndim)
        centred = excess - behaviour * sum_along(weights * excess, 2) + jnp.where(is_longest, late, 0)
        factor = ratio_or_zero(jnp.ones_like(behaviour), jnp.sqrt(behaviour) * state.unit)
        return jnp.clip(centred * factor, -LARGEST, LARGEST)

    def update(
        self,
        state: CriticState,
        sums: BlockSums,
        late: PerPair,
        behaviour: PerPair,
        weights: PerPair,
        trust: Array,
        clock: Clock,
        episodic: bool,
    ) -> CriticState:
        """V and Q follow the returns as `trust` blends their horizons. Q is a mean over about the window's visits."""
        excess = sum_along(trust * _increments(state, sums), 0)[0]
        value = state.value + (sum_along(weights * excess, 1) / (sum_along(weights * sums.visits, 1) + 1))[:, 0]
        error = excess + trust[-1] * late + sums.visits * (state.value[:, None] - state.action_value)
        visits = clock.total(state.visits)
        action_value = state.action_value + error / (behaviour * visits[:, None] / 2 + sums.visits + 1)
        state = state._replace(value=value, action_value=action_value)
        if episodic:
            return state
        # Under the average only differences of V mean anything, so its mean is held at 0.
        value -= sum_along(visits / sum_along(visits, 0) * value, 0)
        return state._replace(value=value, mean_reward=state.mean_reward + sums.passed / sums.steps)


def _increments(state: CriticState, sums: BlockSums) -> PerHorizonAndPair:
    """X for the shortest horizon, and then what each longer one adds."""
    shortest = sums.rewards + sums.tails[0] - sums.visits * state.value[:, None]
    return jnp.concatenate([shortest[None], sums.tails[1:] - sums.tails[:-1]])
