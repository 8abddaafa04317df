"""The unit in which each entry of the gradient is measured, so that no setting depends on the size of rewards."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.horizon import PerRow
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerMessage, PerPair, ratio_or_zero, sum_along, table_sum


class Squares(NamedTuple):
    gradient: PerPair  # Σ z²
    trusted: PerRow  # Σ (Σ trust · |d|)², over the increments d of the longer horizons, with each block's own trust.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """Each entry's own mean square q = Σ z² / n over the n blocks in the window, as in Adam, pooled with the table's:
        scale² = q + `pooling` · u · (visits + 1),
    where u is the table's mean q for one visit, under π, and `visits` are those of the entry's message.

    So a row whose few samples agree by chance leans on the table's scale. A huge penalty sets the scale of its own
    entry alone, once π has given it up.

    A long horizon is many times as noisy as a short one. So when the trust in one rises, a row's q is raised at once by
    what the window would have held under that trust. Otherwise the next few steps could throw the policy into a corner.
    """

    fusable = True

    pooling: Setting = setting(3.0)

    def init(self, policy: PerPair) -> Recent:
        return Recent.empty(Squares(policy, policy[:, :1]))

    def update(self, state: Recent, gradient: PerPair, trusted: PerRow, clock: Clock) -> Recent:
        return state.plus(Squares(gradient**2, trusted), clock.turned)

    def scale(self, state: Recent, policy: PerPair, visits: PerMessage, trusted: PerRow, clock: Clock) -> PerPair:
        """`trusted` is as in `Squares`, but with today's trust for the whole window."""
        squares = state.total
        rise = ratio_or_zero(jnp.maximum(trusted - squares.trusted, 0), sum_along(squares.gradient, 1))
        mean_square = squares.gradient * (1 + rise) / clock.remembered
        per_visit = ratio_or_zero(table_sum(policy * mean_square), sum_along(visits, 0))
        return jnp.sqrt(mean_square + self.pooling * per_visit * (visits[:, None] + 1))
