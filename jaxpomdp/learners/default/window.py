"""The clock of an ascent, and sums over its recent blocks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.numerics.indexing import PerLearner
from jaxpomdp.protocols import Flag

UNIT = 100  # Blocks. A setting is the value of its schedule at this time, which without copies is 10⁵ steps.
LONGEST_BUCKET = 10_000  # Blocks. A float32 sum of many more would round its new terms away.


class Recent(NamedTuple):
    """Sums of a pytree over the blocks in the window."""

    total: Any  # Over both buckets.
    newer: Any  # Over the newer bucket alone.

    @staticmethod
    def empty(like: Any) -> "Recent":
        zeros = jax.tree.map(jnp.zeros_like, like)
        return Recent(zeros, zeros)

    def plus(self, terms: Any, turned: Flag) -> "Recent":
        """With one more block. Where the window has `turned`, the older bucket is dropped and a new one begun."""
        return Recent(
            jax.tree.map(lambda total, newer, term: jnp.where(turned, newer, total) + term, *self, terms),
            jax.tree.map(lambda newer, term: jnp.where(turned, 0, newer) + term, self.newer, terms),
        )


class Clock(NamedTuple):
    """All times are in blocks."""

    age: Int[Array, "*learners"]  # How many this ascent has learned from.
    born: PerLearner  # How many the learner had run when this ascent began.
    head_start: PerLearner  # How many count as past for the length of its steps.
    blocks: Recent  # How many are in the window.
    turned: Flag  # Whether the latest one began a new bucket.

    @staticmethod
    def start(born: PerLearner, head_start: PerLearner) -> "Clock":
        return Clock(jnp.zeros(born.shape, jnp.int32), born, head_start, Recent.empty(born), born < 0)

    @property
    def remembered(self) -> PerLearner:
        return jnp.maximum(self.blocks.total, 1)

    @property
    def time(self) -> PerLearner:
        """t, at the end of the coming block, in units of UNIT."""
        return (self.born + self.age + 1) / UNIT

    @property
    def per_root_age(self) -> PerLearner:
        """1 / √age. XLA turns a division by a root into this on one device and not on several, which changes bits."""
        return jax.lax.rsqrt(self.age.astype(jnp.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """Which blocks the other parts remember: those in two buckets, of which the newer is still filling.

    It is full when it holds `share` · age blocks. The older one is then dropped. So what happened early is forgotten
    exactly, however large it was. Under exponential forgetting, one penalty of 10⁹ would drown all else for good.
    """

    fusable = True

    share: Setting = setting(0.3)

    def tick(self, clock: Clock) -> Clock:
        """The clock with one more block."""
        turned = clock.blocks.newer >= jnp.clip(self.share * clock.age.astype(jnp.float32), 1, LONGEST_BUCKET)
        return clock._replace(age=clock.age + 1, blocks=clock.blocks.plus(1.0, turned), turned=turned)
