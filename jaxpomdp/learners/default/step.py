"""The paper's projected step [12]."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp import simplex
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import UNIT, Clock
from jaxpomdp.numerics.indexing import PerPair, largest, ratio_or_zero, sum_along
from jaxpomdp.numerics.xla import power

LEAST_WEIGHT = 1e-6  # In the projection's metric, relative to the row's largest. Less would be lost in float32.


class StepState(NamedTuple):
    policy: PerPair  # π
    debt: PerPair  # How far below 0 the last step would have taken each entry. It is never positive.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """π ← the projection onto the simplex of π + k · debt + ε (A μ)^(1/4) z / scale, where A counts the actions.

    The length ε = `length` · (100 / age)^`decay` falls with time. The projection uses the metric in which that step
    is a gradient, so the fixed points are the paper's. What it cuts off below 0 is the next step's debt, of which the
    share k = exp(-1 / (`memory` √age)) is kept. So noise does not lift a bad action off 0 again and again.
    """

    fusable = True

    length: Setting = setting(0.07)
    decay: Setting = setting(0.45, high=1)
    memory: Setting = setting(2.0, low=1e-6)

    def init(self, policy: PerPair) -> StepState:
        return StepState(policy, jnp.zeros_like(policy))

    def update(
        self, state: StepState, gradient: PerPair, scale: PerPair, behaviour: PerPair, offered: Any, clock: Clock
    ) -> StepState:
        length = self.length * power(UNIT / (clock.age + clock.head_start), self.decay)
        actions = sum_along((behaviour > 0).astype(jnp.float32), 1)
        pace = ratio_or_zero(jnp.sqrt(jnp.sqrt(actions * behaviour)), scale)
        kept = jnp.exp(-clock.per_root_age / self.memory)
        points = state.policy + kept * state.debt + length * pace * gradient

        metric = pace * jnp.sqrt(behaviour)
        metric = jnp.maximum(ratio_or_zero(metric, largest(metric, 1)), LEAST_WEIGHT)
        projected = simplex.project_offered(points, 0.0, 1, metric, offered)
        level = largest(jnp.where(projected > 0, (points - projected) / metric, -jnp.inf), 1)
        debt = jnp.where(offered & (projected == 0), jnp.minimum(points - level * metric, 0), 0)
        return StepState(projected / sum_along(projected, 1), debt)
