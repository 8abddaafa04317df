"""The compiled programs of a sweep. Each takes what is shared first, then arrays that end in the axis of learners."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxpomdp._fast import engine, hints
from jaxpomdp._fast.compiled import kept, shapes_of
from jaxpomdp._fast.loop import call
from jaxpomdp.checks.arguments import SUM_TOLERANCE
from jaxpomdp.envs.base import Prepared
from jaxpomdp.numerics import xla
from jaxpomdp.numerics.indexing import Bits, PerPair, each, sum_along
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import Actor, Flag
from jaxpomdp.rollouts.loop import Run
from jaxpomdp.sweeps.planning.grid import Setup
from jaxpomdp.sweeps.planning.layout import Layout
from jaxpomdp.tracing.traced import Traced

AXIS = "learners"
SHORT_TEST = 3  # In units of `measuring.UNIT`. Optimising its program would take longer than running it.


class HandedIn(NamedTuple):
    """The learners' policies. A table has NaN for a learner that has failed."""

    table: PerPair  # It has no rows if the policy has no table.
    actor: Actor | None
    failed: Flag  # It has a NaN in its state, or its rows are no distributions.

    @property
    def followed(self) -> PerPair | Actor:
        return self.table if self.actor is None else self.actor


def begin(shared: tuple[Prepared, Words], setup: Setup) -> Run:
    return engine.begin(shared[0], setup.environment, setup.learner, shared[1], setup.index)


def start_from(steps: Array, setup: Setup, run: Run, policy: Any) -> Run:
    steps = jnp.full(setup.index.shape, steps, jnp.float32)
    return run._replace(learner=call(setup.learner, "start_from", run.learner, policy, steps))


def advance(shared: tuple[Prepared, Array], setup: Setup, run: Run) -> Run:
    return engine.advance(shared[0], setup.environment, setup.learner, run, shared[1])


def table_of(actor: Any, environment: Prepared) -> PerPair:
    """An actor has a table if it sees messages, has no carry, and can give its `chances`."""
    messages, actions = environment.num_messages, environment.num_actions
    if (
        messages is None
        or environment.view.needs_mask
        or not hasattr(actor, "chances")
        or jax.tree.leaves(actor.start())
    ):
        return jnp.zeros((0, actions), jnp.float32)
    offered = None if environment.outline.offers is None else environment.outline.offered(messages, actions)
    return jax.vmap(actor.chances)(jnp.arange(messages, dtype=jnp.int32), offered)


def policy(environment: Prepared, setup: Setup, run: Run) -> HandedIn:
    def checked() -> HandedIn:
        found = engine.policy(setup.learner, run)
        actor = None if setup.learner.needs_messages else found
        table = (
            found if actor is None else each(lambda own, _: table_of(own, environment), actor, setup.index)
        ).astype(jnp.float32)  # type: ignore[union-attr]
        wrong = (table < 0) | ~(jnp.abs(sum_along(table, 1) - 1) < SUM_TOLERANCE / 2)
        if environment.outline.offers is not None and len(table):
            wrong |= (table > 0) & ~environment.outline.offered(*table.shape[:2])[..., None]
        floats = (
            leaf for leaf in jax.tree.leaves((run.learner, run.earned)) if jnp.issubdtype(leaf.dtype, jnp.floating)
        )
        flags = [flag.reshape(-1, len(setup.index)) for flag in (*map(jnp.isnan, floats), wrong)]
        failed = jnp.concatenate(flags).any(axis=0)
        return HandedIn(jnp.where(failed[None, None], jnp.nan, table), actor, failed)  # type: ignore[arg-type]

    return xla.one_kernel(checked) if hints.is_ours(setup.learner) else checked()


def record(recorder: Traced, setup: Setup, run: Run) -> dict[str, Array]:
    return each(lambda learner, state, _: recorder(learner, state), setup.learner, run.learner, setup.index)


def tallies(shared: tuple, settings: dict[str, Array], index: Bits, policy: Any) -> Any:
    environment, seed, lengths = shared
    return engine.tallies(environment, settings, policy, seed, index, lengths)


def rollout(shared: tuple, settings: dict[str, Array], index: Bits, table: PerPair) -> Any:
    environment, seed, *how = shared
    return engine.rollout(environment, settings, table, seed, index, *how)


class Programs(NamedTuple):
    begin: Callable[..., Run]
    start_from: Callable[..., Run]
    advance: jax.stages.Wrapped
    policy: Callable[..., HandedIn]
    record: Callable[..., dict[str, Array]]
    tallies: Callable[..., Any]
    rollout: Callable[..., Any]


def spec(leaf: Any) -> PartitionSpec:
    return PartitionSpec(*(None,) * (leaf.ndim - 1), AXIS)


def _sharded(function: Callable, devices: tuple[jax.Device, ...]) -> Callable:
    """Give each device its slice of the learners. They never communicate."""
    if len(devices) == 1:
        return function

    def on_all(shared: Any, *per_learner: Any) -> Any:
        inputs = (PartitionSpec(), *jax.tree.map(spec, per_learner))
        outputs = jax.tree.map(spec, jax.eval_shape(function, shared, *per_learner))
        mapped = jax.shard_map(
            function, mesh=Mesh(devices, (AXIS,)), in_specs=inputs, out_specs=outputs, check_vma=False
        )
        return mapped(shared, *per_learner)

    return on_all


def _jitted(function: Callable, devices: tuple[jax.Device, ...], layout: str, level: int | None) -> Any:
    def traced(*arguments: Any) -> Any:
        # The code relies on NumPy's rules for broadcasting, whatever the user has asked of JAX for their own.
        with xla.tracing_for(layout), jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    program = _sharded(traced, devices)
    program.__name__ = function.__name__  # For profiles and JAX's logs.
    options = xla.cpu_options(layout, level) if devices[0].platform == "cpu" else None
    return jax.jit(program, donate_argnums=(2,) if function is advance else (), compiler_options=options)


def programs(kinds: tuple[type, ...], layout: Layout, environment: Prepared, width: int, test_units: int) -> Programs:
    """For tiles of so many learners. Those that follow fixed policies serve all kinds of learner."""
    shapes = shapes_of(environment), environment.outline, environment.num_messages, width
    # Narrow loops over a model's tables gain nothing from LLVM's higher levels, and the other programs hardly run.
    busy = (advance, tallies) if test_units <= SHORT_TEST else (advance, tallies, rollout)

    def program(function: Any) -> Any:
        own, level = () if function in (tallies, rollout) else kinds, int(function in busy) if layout.is_small else None
        return kept(_jitted, shapes, own, function, layout.devices, layout.target, level)

    return Programs(*map(program, (begin, start_from, advance, policy, record, tallies, rollout)))
