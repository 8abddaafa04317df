"""The policy that acts, which tries every action whatever the ascent thinks of it."""

import dataclasses

import jax

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock
from jaxpomdp.numerics.indexing import PerMessage, PerPair, sum_along


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Exploration:
    """The policy that acts is μ = (π + f · uniform) / (1 + f). In π, which the ascent improves, an action can be at 0.

    For one of M messages, which has the share P of the recent steps, f = `floor` / √(t M P). So a rare message explores
    more: it may be a choice that pays much later, and it gives few samples.

    Args:
        floor: f at t = 1, for a message that is as common as the rest.
    """

    floor: Setting = setting(0.035, low=1e-6, high=1)

    def behaviour(self, policy: PerPair, uniform: PerPair, visits: PerMessage, clock: Clock) -> PerPair:
        frequency = len(visits) * (visits + 1) / sum_along(visits + 1, 0)
        extra = (self.floor * jax.lax.rsqrt(clock.time * frequency))[:, None]
        return (policy + extra * uniform) / (1 + extra)
