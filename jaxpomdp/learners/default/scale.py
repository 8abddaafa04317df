"""The unit in which each entry of the gradient is measured, so that no setting depends on the size of rewards."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock, Recent, no_terms
from jaxpomdp.numerics.indexing import PerMessage, PerPair, sum_along, table_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """Each entry's own mean square q = Σ z² / n over the n blocks in the window, as in Adam, pooled with the table's:
        scale² = q + `pooling` · u · (visits + 1),
    where u is the table's mean q for one visit, under π, and `visits` are those of the entry's message.

    So a row whose few samples agree by chance leans on the table's scale. A huge penalty sets the scale of its own
    entry alone, once π has given it up.

    Args:
        pooling: the weight of the table's mean square beside the entry's own.
    """

    pooling: Setting = setting(4.0)

    def init(self, policy: PerPair) -> Recent:
        return no_terms(policy)

    def update(self, state: Recent, gradient: PerPair, clock: Clock) -> Recent:
        return clock.plus(state, gradient**2)

    def scale(self, state: Recent, policy: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        mean_square = clock.mean(state)
        per_visit = table_sum(policy * mean_square) / sum_along(visits, 0)
        return jnp.sqrt(mean_square + self.pooling * per_visit * (visits[:, None] + 1))
