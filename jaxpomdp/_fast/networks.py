"""Sampling with a built-in network, as one kernel.

A step multiplies a few vectors by each matrix. A library's product would pack that matrix anew at every step, which
takes several times as long as the arithmetic. So the products are written out as loops, which can join the kernel.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp._fast import hints
from jaxpomdp.envs.base import Prepared
from jaxpomdp.learners.own import OwnLearner, Ready
from jaxpomdp.numerics import xla
from jaxpomdp.rollouts import loop

TERMS = 8  # In one turn of a product's loop. Their sum stays in registers.


class Columns:
    """A matrix for `matrix @ vector`, which is all that Equinox's layers ask of their weights."""

    def __init__(self, matrix: Float[Array, "outputs inputs"]) -> None:
        # Flat, or XLA would leave it in memory as it is, with each column's entries far apart.
        self.flat, self.outputs = jax.lax.optimization_barrier(matrix.T.ravel()), len(matrix)

    def __matmul__(self, vector: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        def plus(total: Array, first: Any, count: int) -> Array:
            columns = jax.lax.dynamic_slice_in_dim(self.flat, first * self.outputs, count * self.outputs)
            columns, entries = columns.reshape(count, self.outputs), jax.lax.dynamic_slice_in_dim(vector, first, count)
            return sum((columns[at] * entries[at] for at in range(count)), total)

        turns, rest = divmod(len(vector), TERMS)
        total = plus(jnp.zeros(self.outputs, jnp.float32), turns * TERMS, rest)
        return (
            jax.lax.fori_loop(0, turns, lambda turn, total: plus(total, turn * TERMS, TERMS), total) if turns else total
        )


def _is_built_in(actor: Any) -> bool:
    from jaxpomdp.networks.actor import NetworkActor  # A sweep of tables need not import Equinox.
    from jaxpomdp.networks.architectures import BUILT_IN

    return type(actor) is NetworkActor and type(actor.network) in BUILT_IN.values()


def target(environment: Prepared, learner: Ready) -> str:
    """On a CPU, for `xla.tracing_for` and `xla.cpu_options`."""
    if not isinstance(learner, OwnLearner) or learner.needs_messages:
        return "tiles"
    return (
        "network" if _is_built_in(learner.code.policy.like) and hints.environment_takes_hints(environment) else "plain"
    )


def sample_actor(environment: Prepared, actor: Any, *place_and_steps: Any) -> Any:
    """As `loop.sample_actor`, for the target "network"."""
    if not _is_built_in(actor):
        return loop.sample_actor(environment, actor, *place_and_steps)
    actor = dataclasses.replace(actor, weights=[Columns(own) if own.ndim == 2 else own for own in actor.weights])
    with xla.tracing_for("tiles"):
        return xla.one_kernel(lambda: loop.sample_actor(environment, actor, *place_and_steps))
