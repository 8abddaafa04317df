"""Choosing from the data how far ahead each message looks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.critic import PerHorizonAndPair
from jaxpomdp.learners.default.returns import HORIZONS, PerHorizon
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerLearner, PerPair, ratio_or_zero, sum_along
from jaxpomdp.numerics.xla import power

Trust = Float[Array, "horizons messages 1 *learners"]
PerRow = Float[Array, "messages 1 *learners"]


def trusted_noise(trust: Trust, squares: Array) -> PerRow:
    """The most that increments with these squares can add to the square of a row's gradient."""
    return sum_along(trust[1:] * jnp.sqrt(squares), 0)[0] ** 2


class Evidence(NamedTuple):
    """Of the increments d from each horizon's gradient to the next one's."""

    sums: Float[Array, "increments messages actions *learners"]  # Σ d
    squares: Float[Array, "increments messages 1 *learners"]  # Σ d², over a row's actions too.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Horizon:
    """Blends the gradients of a ladder of horizons 1 / (1 - γ): 1, c, c², c³ and c⁴, where c = `ratio` · t^(1/16).

    So the last grows as t^(1/4), as the paper's does. In episodes it is the whole episode.

    Each rung adds an increment d to the gradient: what the shorter horizon
    misses, and noise. Over the n blocks in the window, with signal = (Σ d)² and noise = Σ d² - signal / (n + `doubt`),
        trust = 1 - `doubt` · noise / signal,
    where both are summed over a row alone, so that idle rows cannot drown the one that knows. An increment has at least
    the trust of any longer one, so a short horizon never decides against clear evidence from a long one.

    Evidence takes time, and a short horizon can lead into a corner meanwhile. So a horizon of `first` / (1 + t) is
    trusted without any, and so is the mean wait for a reward above R, up to `first`.

    A `fixed` horizon above 0 replaces all this with `fixed` · t^(1/4), as in the paper.
    """

    fusable = True

    ratio: Setting = setting(6.0, low=2, high=10)
    doubt: Setting = setting(3.7)
    first: Setting = setting(20.0, low=1)
    fixed: Setting = setting(0.0)

    def _ratio(self, clock: Clock) -> PerLearner:
        return self.ratio * power(clock.time, 1 / 16)

    def ladder(self, clock: Clock) -> PerHorizon:
        rungs = [self._ratio(clock) ** rung for rung in range(HORIZONS)]
        scheduled = jnp.maximum(self.fixed * jnp.sqrt(jnp.sqrt(clock.time)), 1)
        return jnp.stack([jnp.where(self.fixed > 0, scheduled, rung) for rung in rungs]).astype(jnp.float32)

    def discounts(self, clock: Clock, episodic: bool) -> PerHorizon:
        discounts = 1 - 1 / self.ladder(clock)
        whole_episode = jnp.where(episodic & (self.fixed == 0), 1, discounts[-1:])
        return jnp.concatenate([discounts[:-1], whole_episode])

    def init(self, policy: PerPair) -> Recent:
        table = jnp.zeros((HORIZONS - 1, *policy.shape), policy.dtype)
        return Recent.empty(Evidence(table, table[:, :, :1]))

    def update(self, state: Recent, gradients: PerHorizonAndPair, clock: Clock) -> Recent:
        return state.plus(Evidence(gradients[1:], sum_along(gradients[1:] ** 2, 2)), clock.turned)

    def earned(self, state: Recent, clock: Clock) -> Array:
        """Each row's trust in each increment, by its evidence alone."""
        blocks = clock.remembered
        signal = sum_along((state.total.sums / blocks) ** 2, 2)
        surplus = signal - self.doubt * (state.total.squares / blocks**2 - signal / (blocks + self.doubt))
        return ratio_or_zero(surplus, signal)

    def trust(self, state: Recent, clock: Clock, above: PerLearner) -> Trust:
        """The weight of each entry of the gradients, from 0 to 1. `above` is the share of steps that pay over R."""
        unproven = jnp.maximum(self.first / (1 + clock.time), 1 / jnp.maximum(above, 1 / self.first))
        rungs = jnp.where(self.fixed > 0, HORIZONS, jnp.log(unproven) / jnp.log(self._ratio(clock)))
        trusts = [jnp.maximum(earned, rungs - rung) for rung, earned in enumerate(self.earned(state, clock))]
        for rung in reversed(range(len(trusts) - 1)):
            trusts[rung] = jnp.maximum(trusts[rung], trusts[rung + 1])
        return jnp.clip(jnp.stack([jnp.ones_like(trusts[0]), *trusts]), 0, 1)
