"""The unit in which each entry of the gradient is measured, so that no setting depends on the size of rewards."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerMessage, PerPair, ratio_or_zero, sum_along


class Moments(NamedTuple):
    sums: PerPair  # Σ z
    squares: PerPair  # Σ z²


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """Each entry's own root mean square, as in Adam, with its noise counted extra. Over the n blocks in the window,
        q = Σ z² + `caution` (Σ z² - (Σ z)² / n),
        scale² = (q + u (`pooling` · visits + `prior_visits`)) / n,
    where u is the table's mean q for one visit, under π, and `visits` are those of the entry's message.

    So a clear gradient gives a step of full length, and one that is all noise a shorter one. A row with few visits
    leans on the table's scale. A huge penalty sets the scale of its own entry alone, once π has given it up.
    """

    fusable = True

    caution: Setting = setting(1.9)
    pooling: Setting = setting(0.67)

    def init(self, policy: PerPair) -> Recent:
        return Recent.empty(Moments(policy, policy))

    def update(self, state: Recent, gradient: PerPair, clock: Clock) -> Recent:
        return state.plus(Moments(gradient, gradient**2), clock.turned)

    def scale(self, state: Recent, policy: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        blocks = clock.remembered
        mean, square = state.total.sums / blocks, state.total.squares / blocks
        own = square + self.caution * jnp.maximum(square - mean**2, 0)
        row = sum_along(policy * own, 1)
        per_visit = ratio_or_zero(sum_along(row, 0), sum_along(visits, 0))
        return jnp.sqrt(own + per_visit * self.pooling * (visits[:, None] + 1))
