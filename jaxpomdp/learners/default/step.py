"""The paper's projected step [12]."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpomdp import simplex
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.window import Clock
from jaxpomdp.numerics.indexing import PerPair, largest, ratio_or_zero, sum_along

LEAST_WEIGHT = 1e-6  # In the projection's metric, relative to the row's largest. Less would be lost in float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """Moves a point x whose positive part is the policy, π = max(x, 0). With A actions, after n blocks,
        x ← x + `pull` / (n + `head_start`) · (uniform - x) + ε (A μ)^(1/4) z / scale,
        ε = `length` / √(1 + n / `patience`).

    Each row is then shifted so that its positive part sums to 1. That makes π the projection of x onto the simplex, in
    the metric in which the step is a gradient. What falls below 0 stays in x, as in dual averaging, so noise does not
    lift a bad action off 0 again and again.

    A step is divided by its own noise, so it is as long without evidence as with it. The pull takes back what no
    further evidence supports. Since ε falls as 1 / √n, noise alone then keeps x within a fixed distance of uniform.

    Args:
        length: of the first steps, in standard deviations of the gradient.
        patience: the blocks after which steps shorten.
        pull: the strength of the pull towards the uniform policy.
        head_start: in blocks. It keeps the first pulls from undoing the first steps.
    """

    length: Setting = setting(0.095)
    patience: Setting = setting(250.0, low=1)
    pull: Setting = setting(1.15)
    head_start: Setting = setting(55.0, low=1)

    def update(
        self, point: PerPair, gradient: PerPair, scale: PerPair, behaviour: PerPair, uniform: PerPair, clock: Clock
    ) -> PerPair:
        """`uniform` is 0 for an action that is not offered."""
        blocks, offered = clock.elapsed, uniform > 0
        pace = ratio_or_zero(jnp.sqrt(jnp.sqrt(ratio_or_zero(behaviour, uniform))), scale)
        point += jnp.minimum(self.pull / (blocks + self.head_start), 1) * (uniform - point)
        # XLA turns a division by a root into rsqrt on one device and not on several, which would change bits.
        point += self.length * jax.lax.rsqrt(1 + blocks / self.patience) * pace * gradient

        metric = pace * jnp.sqrt(behaviour)
        metric = jnp.maximum(ratio_or_zero(metric, largest(metric, 1)), LEAST_WEIGHT)
        level = simplex.threshold(jnp.where(offered, point, simplex.BARRED), 1.0, 1, metric)
        point = jnp.where(offered, point - level * metric, 0)
        return point / sum_along(jnp.maximum(point, 0), 1)  # Takes out the rounding.
