"""Running the engine for a user's own loop. Within their `jit` and sharding no option of the compiler can be set."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxpomdp._fast import engine
from jaxpomdp._fast.compiled import kept, shapes_of
from jaxpomdp._fast.tiles import in_tiles, tile_width
from jaxpomdp.envs.base import Prepared
from jaxpomdp.learners.own import Ready
from jaxpomdp.numerics import xla
from jaxpomdp.rollouts.loop import Run


def _jitted(function: Callable, target: str) -> Callable:
    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with xla.tracing_for(target):
            return function(*arguments)

    is_cpu = jax.default_backend() == "cpu"
    return jax.jit(traced, compiler_options=xla.cpu_options(target) if is_cpu else None)


def compiled(function: Callable, kinds: tuple[type, ...], *arguments: Any, target: str = "plain") -> Any:
    """function(*arguments), compiled once and as `sweep` would. Within a user's own `jit`, that one serves."""
    is_cpu, leaves = jax.default_backend() == "cpu", jax.tree.leaves((arguments, jnp.zeros(())))
    with jax.numpy_rank_promotion("allow"), xla.tracing_for("own jit" if is_cpu else "plain"):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return function(*arguments)
        return kept(_jitted, shapes_of(arguments), kinds, function, target if is_cpu else "plain")(*arguments)


def on_each_device(function: Callable, own: Any, run: Run) -> Any:
    """function(own, run) on each device's learners, so that no collective is needed. All arrays end in their axis."""
    kind = jax.typeof(run.step[0])
    mesh = kind.sharding.mesh
    free = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    split = kind.sharding.spec[0] if mesh.explicit_axes else free
    if mesh.empty or (free and kind.shape[0] % mesh.size and not mesh.explicit_axes):
        return function(own, run)

    def spec(leaf: Any) -> PartitionSpec:
        return PartitionSpec(*(None,) * (leaf.ndim - 1), split or None)

    like = jax.eval_shape(
        function, *jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (own, run))
    )
    if mesh.explicit_axes:
        own, run = jax.tree.map(lambda leaf: jax.reshard(leaf, jax.NamedSharding(mesh, spec(leaf))), (own, run))
    how = {"in_specs": jax.tree.map(spec, (own, run)), "out_specs": jax.tree.map(spec, like), "axis_names": set(free)}
    return _unchecked(function, (own, run), mesh=mesh, **how)


def within_any_map(function: Callable, *arguments: Any) -> Any:
    """function(*arguments), also inside a user's own `shard_map`, where the arguments may differ among devices."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*arguments)
    return _unchecked(function, arguments, in_specs=PartitionSpec(), out_specs=PartitionSpec())


def _unchecked(function: Callable, arguments: tuple, **how: Any) -> Any:
    """Under a `shard_map` that does not check which values vary among devices.

    Inside the user's own it maps over no axis, and only lifts that check. Unchecked operations drop the mark of a
    varying value, so it is taken off all arguments and put back on the results.
    """
    varying = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(arguments)))

    def unmarked(*given: Any) -> Any:
        return function(*jax.tree.map(lambda leaf: leaf[None][0], given))

    def marked(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(varying - jax.typeof(leaf).mat.varying), to="varying")

    return jax.tree.map(marked, jax.shard_map(unmarked, check_vma=False, **how)(*arguments))


def advance(environment: Prepared, settings: dict[str, Array], learner: Ready, run: Run, blocks: Array) -> Run:
    """On a CPU the learners take turns in tiles, as in `sweep`."""
    if jax.default_backend() != "cpu" or environment.on_host:
        with xla.tracing_for("plain" if environment.on_host else "wide"):
            return engine.advance(environment, settings, learner, run, blocks)
    learners = run.step[0].size
    lanes = in_tiles(learners, min(learners, tile_width(environment, learner, 2 * learners)))
    tiles = jax.tree.map(lambda leaf: jnp.moveaxis(jnp.asarray(leaf)[..., lanes], -2, 0), (settings, learner, run))
    moved = jax.lax.map(lambda tile: engine.advance(environment, tile[0], tile[1], tile[2], blocks), tiles)
    return jax.tree.map(lambda leaf: jax.lax.collapse(jnp.moveaxis(leaf, 0, -2), -2)[..., :learners], moved)
