"""Choosing from the data how far ahead each message looks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.critic import PerHorizonAndPair
from jaxpomdp.learners.default.returns import HORIZONS, PerHorizon
from jaxpomdp.learners.default.window import Clock, Recent, no_terms
from jaxpomdp.numerics.indexing import PerLearner, PerPair, power, ratio_or_zero, sum_along

Trust = Float[Array, "horizons messages 1 *learners"]


class Evidence(NamedTuple):
    """Of the increments d from each horizon's gradient to the next one's."""

    sums: Recent  # Σ d, as [increment, message, action].
    squares: Recent  # Σ d², over a row's actions too.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Horizon:
    """Blends the gradients of a ladder of horizons 1 / (1 - γ): 1, c, c², c³ and c⁴, where c = `ratio` · t^(1/16).

    So the last grows as t^(1/4), as the paper's does. In episodes it is the whole episode.

    A horizon of `first` · t^(1/4) is trusted without evidence. Each rung above it adds an increment d to the gradient:
    what the shorter horizon misses, and noise. Over the n blocks in the window, with signal = (Σ d)² and
    noise = Σ d² - signal / (n + `doubt`), that increment has the weight
        trust = 1 - `doubt` · noise / signal,
    where both are summed over a row alone, so that idle rows cannot drown the one that knows.

    A `fixed` horizon above 0 replaces all this with `fixed` · t^(1/4), as in the paper.

    Args:
        ratio: between two neighbouring horizons at t = 1.
        doubt: how many times its noise an increment's signal must be before it counts.
        first: the horizon that needs no evidence, at t = 1.
        fixed: the one horizon to use at t = 1, or 0.
    """

    ratio: Setting = setting(4.3, low=2, high=10)
    doubt: Setting = setting(3.2)
    first: Setting = setting(15.0, low=1)
    fixed: Setting = setting(0.0)

    def _ratio(self, clock: Clock) -> PerLearner:
        return self.ratio * power(clock.time, 1 / 16)

    def ladder(self, clock: Clock) -> PerHorizon:
        rungs = [self._ratio(clock) ** rung for rung in range(HORIZONS)]
        scheduled = jnp.maximum(self.fixed * power(clock.time, 1 / 4), 1)
        return jnp.stack([jnp.where(self.fixed > 0, scheduled, rung) for rung in rungs]).astype(jnp.float32)

    def discounts(self, clock: Clock, episodic: bool) -> PerHorizon:
        discounts = 1 - 1 / self.ladder(clock)
        whole_episode = jnp.where(episodic & (self.fixed == 0), 1, discounts[-1:])
        return jnp.concatenate([discounts[:-1], whole_episode])

    def init(self, policy: PerPair) -> Evidence:
        table = jnp.zeros((HORIZONS - 1, *policy.shape))
        return Evidence(no_terms(table), no_terms(table[:, :, :1]))

    def update(self, state: Evidence, gradients: PerHorizonAndPair, clock: Clock) -> Evidence:
        increments = gradients[1:]
        return Evidence(clock.plus(state.sums, increments), clock.plus(state.squares, sum_along(increments**2, 2)))

    def earned(self, state: Evidence, clock: Clock) -> Array:
        """Each row's trust in each increment, by its evidence alone."""
        blocks, signal = clock.remembered, sum_along(clock.mean(state.sums) ** 2, 2)
        noise = clock.mean(state.squares) / blocks - signal / (blocks + self.doubt)
        return ratio_or_zero(signal - self.doubt * noise, signal)

    def trust(self, state: Evidence, clock: Clock) -> Trust:
        """The weight of each entry of the gradients, from 0 to 1."""
        unproven = jnp.log(self.first * power(clock.time, 1 / 4)) / jnp.log(self._ratio(clock))
        rungs = jnp.where(self.fixed > 0, HORIZONS, unproven)
        trusts = [jnp.maximum(earned, rungs - rung) for rung, earned in enumerate(self.earned(state, clock))]
        return jnp.clip(jnp.stack([jnp.ones_like(trusts[0]), *trusts]), 0, 1)
