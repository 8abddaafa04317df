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
    """The behaviour policy μ = (1 - f) π + f · uniform. The ascent improves π, in which an action can have probability 0.

    With M messages, of which this one has the share P of the recent steps,
        f = max(`floor` / √max(t, 1), min(`floor` / √(t M P), 1 / (M + 1))).
    So a rare message explores more: it may be a choice that pays much later, and it gives few samples. The limit keeps
    what that adds to a path through all the messages below one random action.
    """

    fusable = True

    floor: Setting = setting(0.08, low=1e-6, high=1)

    def behaviour(self, policy: PerPair, uniform: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        frequency = len(visits) * (visits + 1) / sum_along(visits + 1, 0)
        if_rare = jnp.minimum(self.floor / jnp.sqrt(clock.time * frequency), 1 / (len(visits) + 1))
        share = jnp.maximum(self.floor / jnp.sqrt(jnp.maximum(clock.time, 1)), if_rare)[:, None]
        return (1 - share) * policy + share * uniform
