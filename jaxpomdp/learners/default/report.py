"""The policy that an ascent hands in, which is less noisy than its latest."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerPair, largest, ratio_or_zero, sum_along


class Usage(NamedTuple):
    policy: PerPair  # Σ π
    in_use: PerPair  # The blocks in which π was above 0.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """The mean of π over the window, without the actions that only noise lifts off 0.

    Such an action falls back to 0 again and again, and one that the best policy mixes in hardly ever does. With u the
    blocks in which an action was above 0, relative to the most in its row,
        reported ∝ mean(π) · max(u - `given_up`, 0).
    So an action that was given up has a probability of exactly 0.
    """

    fusable = True

    given_up: Setting = setting(0.5, high=0.99)

    def init(self, policy: PerPair) -> Recent:
        return Recent.empty(Usage(policy, policy))

    def update(self, state: Recent, policy: PerPair, clock: Clock) -> Recent:
        return state.plus(Usage(policy, (policy > 0).astype(policy.dtype)), clock.turned)

    def policy(self, state: Recent, latest: PerPair, clock: Clock) -> PerPair:
        use = ratio_or_zero(state.total.in_use, largest(state.total.in_use, 1))
        kept = state.total.policy * jnp.maximum(use - self.given_up, 0)
        return jnp.where(clock.age > 0, ratio_or_zero(kept, sum_along(kept, 1)), latest)
