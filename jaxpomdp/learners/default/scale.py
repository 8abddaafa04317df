"""The unit in which each entry of the gradient is measured, so that no setting depends on the size of rewards."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerMessage, PerPair, ratio_or_zero, sum_along, table_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """Each entry's own mean square q = Σ z² / n over the n blocks in the window, as in Adam, pooled with the table's:
        scale² = q + `pooling` · u · (visits + 1),
    where u is the table's mean q for one visit, under π, and `visits` are those of the entry's message.

    So a row whose few samples agree by chance leans on the table's scale. A huge penalty sets the scale of its own
    entry alone, once π has given it up.
    """

    fusable = True

    pooling: Setting = setting(3.0)

    def init(self, policy: PerPair) -> Recent:
        return Recent.empty(policy)

    def update(self, state: Recent, gradient: PerPair, clock: Clock) -> Recent:
        return state.plus(gradient**2, clock.turned)

    def scale(self, state: Recent, policy: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        own = state.total / clock.remembered
        per_visit = ratio_or_zero(table_sum(policy * own), sum_along(visits, 0))
        return jnp.sqrt(own + self.pooling * per_visit * (visits[:, None] + 1))
