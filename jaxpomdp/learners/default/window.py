"""The clock of an ascent, and sums over its recent blocks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.numerics.indexing import PerLearner, one_hot

UNIT = 100  # Blocks. A setting is the value of its schedule at this time, which without copies is 10⁵ steps.
LONGEST_SUM = 10_000  # Blocks. A float32 sum of many more would round its new terms away.
# Two sums of the same terms, which are restarted in turn. The older one is the sum over the window.
Recent = Float[Array, "2 ..."]


def no_terms(like: Array) -> Recent:
    return jnp.zeros((2, *like.shape), jnp.float32)


class Clock(NamedTuple):
    """All times are in blocks."""

    age: Int[Array, "*learners"]  # How many this ascent has learned from.
    born: PerLearner  # How many the learner had run when this ascent began.
    blocks: Recent  # How many each of the two sums holds.

    @staticmethod
    def start(born: PerLearner) -> "Clock":
        return Clock(jnp.zeros(born.shape, jnp.int32), born, no_terms(born))

    @property
    def elapsed(self) -> PerLearner:
        """n, the blocks that the learner has run."""
        return self.born + self.age

    @property
    def time(self) -> PerLearner:
        """t, at the end of the coming block, in units of UNIT."""
        return (self.elapsed + 1) / UNIT

    @property
    def remembered(self) -> PerLearner:
        """The number of blocks in the window."""
        return jnp.maximum(self.total(self.blocks), 1)

    def plus(self, sums: Recent, term: Array) -> Recent:
        """With the term of the block that `Window.tick` has just counted."""
        is_restarted = (self.blocks == 1).reshape(2, *(1,) * (term.ndim - self.age.ndim), *self.age.shape)
        return jnp.where(is_restarted, 0, sums) + term

    def total(self, sums: Recent) -> Array:
        return jnp.where(self.blocks[0] > self.blocks[1], sums[0], sums[1])

    def mean(self, sums: Recent) -> Array:
        return self.total(sums) / self.remembered


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """Says which blocks the other parts remember.

    They keep every sum twice. When the newer of the two holds `share` · age blocks, the older starts again from 0. So
    early blocks are forgotten exactly. Under exponential forgetting, one penalty of 10⁹ would drown all else for good.

    Args:
        share: of its age, that the newer sum holds when the older starts again.
    """

    share: Setting = setting(0.33)

    def tick(self, clock: Clock) -> Clock:
        """The clock with one more block."""
        first, second = clock.blocks
        is_full = jnp.minimum(first, second) >= jnp.clip(self.share * clock.age.astype(jnp.float32), 1, LONGEST_SUM)
        is_older = one_hot((second > first).astype(jnp.int32), 2)
        return clock._replace(age=clock.age + 1, blocks=jnp.where(is_full & is_older, 0, clock.blocks) + 1)
