"""Where a new ascent starts, so that it may climb another hill than the champion's."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp import simplex
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerPair, one_hot, sum_along, table_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Challengers:
    """A challenger takes one random action in each row: it starts at a random corner.

    With memory, it writes its memory by a sparse graph. A memory that is written at random tells nothing, so no
    gradient leads from there to reading it. Let c = min(M P / 2, 1) say how common a message is. With chance c it keeps
    the memory, and otherwise writes a random state. The share 1 - c of its actions is uniform, so that it soon learns
    what to do with what it reads.
    """

    def draw(self, taken: PerPair, uniform: PerPair, memory: int, seed: Bits) -> PerPair:
        """`taken` counts the champion's recent actions, with no row of zeros. `uniform` is over the offered ones."""
        messages, actions, *learners = uniform.shape
        rows = jnp.arange(messages + 1, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners))

        def bits(purpose: int) -> Bits:
            """One word for each row, and a last one for the whole table."""
            return streams.scrambled(seed + streams.scrambled(4 * rows + jnp.uint32(purpose)))

        drawn = _rows_at(simplex.draw(jnp.moveaxis(uniform, 1, 0), bits(0)[:-1]), actions)
        if memory == 1:
            return drawn
        return _sparse_graph(taken, drawn, uniform, memory, bits(1), bits(2))


def _sparse_graph(taken: PerPair, drawn: PerPair, uniform: PerPair, memory: int, coins: Bits, states: Bits) -> PerPair:
    """Half of these act as `drawn`. The rest act as the champion has, by the counts `taken`, whatever their memory."""
    messages, _, *learners = drawn.shape

    def of_task(table: PerPair) -> Array:
        """Over the task's own actions, whatever they write."""
        return table.reshape(messages, -1, memory, *learners).sum(axis=2)

    taken = jnp.repeat(of_task(taken).reshape(messages // memory, memory, -1, *learners).sum(axis=1), memory, axis=0)
    common, chance = jnp.minimum(messages / 2 * sum_along(taken, 1) / table_sum(taken), 1), simplex.uniform(coins)
    acts = jnp.where(chance[-1] < 0.5, taken / sum_along(taken, 1), of_task(drawn))
    acts = common * acts + (1 - common) * of_task(uniform)
    read = jnp.arange(messages, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners)) % memory
    keeps = jnp.repeat(chance[:-1:memory], memory, axis=0) < common[:, 0]
    written = jnp.where(keeps, read, states[:-1] % memory)
    return (acts[:, :, None] * _rows_at(written, memory)[:, None]).reshape(drawn.shape)


def _rows_at(choice: Array, size: int) -> Array:
    return jnp.moveaxis(one_hot(choice, size), 0, 1)
