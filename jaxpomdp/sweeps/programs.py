"""The compiled programs of a sweep. Each takes what is shared first, then arrays that end in the axis of learners."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxpomdp.checks.arguments import SUM_TOLERANCE
from jaxpomdp.numerics import xla
from jaxpomdp.numerics.indexing import Bits, PerPair, sum_along
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment, BlockLearner
from jaxpomdp.rollouts import assessment, training
from jaxpomdp.rollouts.training import Run

AXIS = "learners"


def _hints(tiles: bool, *parts: BlockEnvironment | BlockLearner) -> AbstractContextManager:
    return xla.hints(tiles and all(vars(type(part)).get("fusable") for part in parts))


def begin(shared: tuple[BlockEnvironment, Words], learner: BlockLearner, index: Bits, *, tiles: bool) -> Run:
    environment, seed = shared
    with _hints(tiles, environment, learner):
        return xla.one_kernel(lambda: training.begin(environment, learner, seed, index))  # It compiles sooner.


def start_from(steps: Array, learner: BlockLearner, run: Run, policy: PerPair, *, tiles: bool) -> Run:
    return run._replace(learner=learner.start_from(run.learner, policy, jnp.full_like(policy[0, 0], steps)))


def advance(
    shared: tuple[BlockEnvironment, Array], learner: BlockLearner, run: Run, *, unroll: int, tiles: bool
) -> Run:
    environment, blocks = shared
    with _hints(tiles, environment, learner):
        return training.advance(environment, learner, run, blocks, unroll)


def policy(_: None, learner: BlockLearner, run: Run, *, tiles: bool) -> PerPair:
    with _hints(tiles, learner):
        return xla.one_kernel(lambda: _checked_policy(learner, run))


def _checked_policy(learner: BlockLearner, run: Run) -> PerPair:
    """The learners' policies, or NaN for one that has a NaN in its state or whose rows are no distributions."""
    table = learner.policy(run.learner).astype(jnp.float32)
    wrong = (table < 0) | ~(jnp.abs(sum_along(table, 1) - 1) < SUM_TOLERANCE / 2)
    floats = [leaf for leaf in jax.tree.leaves((run.learner, run.earned)) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    everything = [leaf.reshape(-1, table.shape[-1]) for leaf in (*floats, jnp.where(wrong, jnp.nan, 0))]
    return jnp.where(jnp.isnan(jnp.concatenate(everything)).any(axis=0), jnp.nan, table)


def follow(shared: tuple, table: PerPair, index: Bits, *, tiles: bool) -> assessment.Rollouts:
    environment, seed, *how = shared
    with _hints(tiles, environment):
        return assessment.follow(environment, table, seed, index, *how)


class Programs(NamedTuple):
    begin: Callable[..., Run]
    start_from: Callable[..., Run]
    advance: Callable[..., Run]
    policy: Callable[..., PerPair]
    follow: Callable[..., assessment.Rollouts]


def spec(leaf: Any) -> PartitionSpec:
    return PartitionSpec(*(None,) * (leaf.ndim - 1), AXIS)


def _sharded(function: Callable, devices: tuple[jax.Device, ...]) -> Callable:
    """Give each device its slice of the learners. They never communicate."""
    if len(devices) == 1:
        return function

    def on_all(shared: Any, *own: Any) -> Any:
        inputs = (PartitionSpec(), *jax.tree.map(spec, own))
        outputs = jax.tree.map(spec, jax.eval_shape(function, shared, *own))
        mapped = jax.shard_map(
            function, mesh=Mesh(devices, (AXIS,)), in_specs=inputs, out_specs=outputs, check_vma=False
        )
        return mapped(shared, *own)

    return on_all


@functools.cache
def programs(kind: type, devices: tuple[jax.Device, ...], unroll: int) -> Programs:
    """Each kind of learner gets functions of its own.

    JAX 0.10 and 0.11 take the trees of two dataclasses with as many fields for equal, so a function shared between
    them would now and then run the wrong learner's program.
    """
    cpu = devices[0].platform == "cpu"
    tiles = cpu and unroll == 1  # Run on the CPU, a GPU's layout is the very program that a GPU gets.

    def compiled(function: Callable, *donated: int, **static: int) -> Callable:
        program = _sharded(functools.partial(function, tiles=tiles, **static), devices)
        program.__name__ = function.__name__  # For profiles and JAX's logs.
        return jax.jit(program, donate_argnums=donated, compiler_options=xla.CPU_OPTIONS if cpu else None)

    return Programs(
        compiled(begin), compiled(start_from), compiled(advance, 2, unroll=unroll), compiled(policy), compiled(follow)
    )
