"""Where a new ascent starts, so that it may climb another hill than the champion's."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp import simplex
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerMessage, PerPair, one_hot, sum_along, table_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Challengers:
    """A challenger takes one random action in each row, but keeps a random share of the champion's rows, up to `kept`.

    With memory, the share `graphs` of challengers write theirs by a sparse graph: a rare message writes any state,
    and a common one most often the state that it read. A memory that is written at random tells nothing, so no
    gradient leads from there to reading it.
    """

    fusable = True

    kept: Setting = setting(0.5, high=1)
    graphs: Setting = setting(0.7, high=1)
    x_soft: Setting = setting(1.0)
    x_usual: Setting = setting(0.5, high=1)

    def draw(self, champion: PerPair, visits: PerMessage, uniform: PerPair, memory: int, seed: Bits) -> PerPair:
        """`visits` are the champion's, and `uniform` is over the offered actions."""
        messages, actions, *learners = uniform.shape
        rows = jnp.arange(messages + 1, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners))

        def bits(purpose: int) -> Bits:
            """One word for each row, and a last one for the whole table."""
            return streams.scrambled(seed + streams.scrambled(4 * rows + jnp.uint32(purpose)))

        corner, chance = simplex.draw(jnp.moveaxis(uniform, 1, 0), bits(0)[:-1]), simplex.uniform(bits(1))
        policy = jnp.where((chance[:-1] < self.kept * chance[-1])[:, None], champion, _rows_at(corner, actions))
        if memory > 1:
            graph = self._sparse_graph(champion, visits, policy, uniform, memory, bits(2), bits(3))
            policy = jnp.where(simplex.uniform(bits(0)[-1]) < self.graphs, graph, policy)
        return policy

    def _sparse_graph(
        self, champion: PerPair, visits: PerMessage, drawn: PerPair, uniform: PerPair, memory: int, coins: Bits, states: Bits
    ) -> PerPair:
        """Half of these act as the champion does on each message, whatever its memory, and half as `drawn`."""
        messages, _, *learners = drawn.shape
        taken = (visits[:, None] + 1) * champion
        taken = taken.reshape(messages // memory, memory, -1, memory, *learners).sum(axis=(1, 3))
        common = jnp.minimum(len(taken) * sum_along(taken, 1)[:, 0] / table_sum(taken), 1)
        usual, chance = jnp.repeat(taken / sum_along(taken, 1), memory, axis=0), simplex.uniform(coins)
        acts = jnp.where(chance[-1] < self.x_usual, usual, drawn.reshape(messages, -1, memory, *learners).sum(axis=2))
        soft = self.x_soft * (1 - jnp.repeat(common, memory, axis=0)[:, None])
        acts = (1 - soft) * acts + soft * uniform.reshape(messages, -1, memory, *learners).sum(axis=2)
        read = jnp.arange(messages, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners)) % memory
        keeps = jnp.repeat(chance[:-1:memory] < common, memory, axis=0)
        written = jnp.where(keeps, read, states[:-1] % memory)
        return (acts[:, :, None] * _rows_at(written, memory)[:, None]).reshape(drawn.shape)


def _rows_at(choice: Array, size: int) -> Array:
    return jnp.moveaxis(one_hot(choice, size), 0, 1)
