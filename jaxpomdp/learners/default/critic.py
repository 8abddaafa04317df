"""From a block's returns to the gradient, and the baselines V and R that it needs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.returns import BlockSums
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, ratio_or_zero, sum_along

PerHorizonAndPair = Float[Array, "horizons messages actions *learners"]
LARGEST = 1e14  # Of an entry of the gradient. Its square, summed over a window and a table, still fits in float32.


class Counts(NamedTuple):
    visits: PerMessage
    above: PerLearner  # Each block's share of steps that paid more than R.
    ticks: PerLearner  # Steps, or ends of episodes.


class PairSums(NamedTuple):
    """They give the estimate of Q. Learning does not need them."""

    excess: PerPair  # X
    visits: PerPair


class CriticState(NamedTuple):
    mean_reward: PerLearner  # R. It stays 0 under an episodic objective.
    value: PerMessage  # V
    counts: Recent
    pairs: Recent

    @property
    def visits(self) -> PerMessage:
        return self.counts.total.visits

    @property
    def action_value(self) -> PerPair:
        return self.value[:, None] + ratio_or_zero(*self.pairs.total)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Critic:
    """Estimates the paper's gradient P(m) [Q(m, a) - V(m)] from one block, for each horizon.

    Let n count a pair's visits, X sum its returns less V(m), and w = π / μ. With N = Σ_a w n and Y = Σ_a w X,
        z = [X - (n + μ) Y / (N + 1)] (N + 1) / (max(N, 1) √μ).
    So a row with many visits is compared with its own mean in this block, and a row with one visit with V. Dividing
    by √μ gives rare and common actions the same noise. With α = min(`rate` / √age, 1), the baselines follow:
        V ← V + α Y / (N + 1),    R ← R + α mean(w (r - R)).
    """

    fusable = True

    rate: Setting = setting(4.0)

    def init(self, policy: PerPair, mean_reward: PerLearner) -> CriticState:
        rows = jnp.zeros_like(policy[:, 0])
        return CriticState(
            mean_reward, rows, Recent.empty(Counts(rows, rows[0], rows[0])), Recent.empty(PairSums(policy, policy))
        )

    def gradients(
        self, state: CriticState, sums: BlockSums, late: PerPair, behaviour: PerPair, weights: PerPair
    ) -> PerHorizonAndPair:
        """z for the shortest horizon, and then what each longer one adds. `late` is the trace's part of the longest."""
        excess, counted = _increments(state, sums), sum_along(weights * sums.visits, 1)
        own_mean = sum_along(weights * excess, 2) / (counted + 1)
        centred = (excess - (sums.visits + behaviour) * own_mean) * ((counted + 1) / jnp.maximum(counted, 1))
        is_longest = (jnp.arange(len(excess)) == len(excess) - 1).reshape(-1, *(1,) * late.ndim)
        whitened = (centred + jnp.where(is_longest, late, 0)) * jnp.where(behaviour > 0, jax.lax.rsqrt(behaviour), 0)
        return jnp.clip(whitened, -LARGEST, LARGEST)

    def counted(self, state: CriticState, sums: BlockSums, clock: Clock) -> CriticState:
        counts = Counts(sum_along(sums.visits, 1)[:, 0], sums.above / sums.steps, sums.ticks)
        return state._replace(counts=state.counts.plus(counts, clock.turned))

    def update(
        self,
        state: CriticState,
        sums: BlockSums,
        late: PerPair,
        weights: PerPair,
        trust: Array,
        clock: Clock,
        episodic: bool,
    ) -> CriticState:
        """V follows the returns as `trust` blends their horizons."""
        excess = sum_along(trust * _increments(state, sums), 0)[0]
        state = state._replace(pairs=state.pairs.plus(PairSums(excess + trust[-1] * late, sums.visits), clock.turned))
        error = (sum_along(weights * excess, 1) / (sum_along(weights * sums.visits, 1) + 1))[:, 0]
        rate = jnp.minimum(self.rate * clock.per_root_age, 1)
        value = state.value + rate * error
        if episodic:
            return state._replace(value=value)
        # Under the average only differences of V mean anything, so its mean is held at 0.
        value -= sum_along(state.visits * value, 0) / sum_along(state.visits, 0)
        return state._replace(value=value, mean_reward=state.mean_reward + rate * sums.passed / sums.steps)


def _increments(state: CriticState, sums: BlockSums) -> PerHorizonAndPair:
    """X for the shortest horizon, and then what each longer one adds."""
    shortest = sums.rewards + sums.tails[0] - sums.visits * state.value[:, None]
    return jnp.concatenate([shortest[None], sums.tails[1:] - sums.tails[:-1]])
