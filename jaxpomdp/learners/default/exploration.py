"""The policy that acts, which tries every action whatever the ascent thinks of it."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock
from jaxpomdp.numerics.indexing import PerMessage, PerPair, sum_along


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Exploration:
    """The behaviour policy μ = (1 - f) π + f · uniform, where f = min(`floor` / √t, `most`).

    The ascent improves π, in which an action can have probability 0. Only μ keeps a floor.
    """

    fusable = True

    floor: Setting = setting(0.12, low=1e-6, high=1)

    def behaviour(self, policy: PerPair, uniform: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        frequency = len(visits) * (visits + 1) / sum_along(visits + 1, 0)
        of_rare_rows = jnp.minimum(self.floor / jnp.sqrt(clock.time * frequency), 1 / (len(visits) + 1))
        share = jnp.maximum(self.floor / jnp.sqrt(jnp.maximum(clock.time, 1)), of_rare_rows)[:, None]
        return (1 - share) * policy + share * uniform
