"""The whole run as pure functions, for many learners at once. They compose with your own `jit`, `scan` and sharding.

Every array of a run ends in the axis of learners, which never communicate.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp._fast import engine, inside_jit, networks
from jaxpomdp._fast.loop import call
from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.envs.base import Prepared
from jaxpomdp.envs.making import prepared
from jaxpomdp.learners.own import Ready, needs_messages, ready_learner, usual_copies, with_settings
from jaxpomdp.learners.starts import start_of
from jaxpomdp.numerics import streams
from jaxpomdp.policy import Memory
from jaxpomdp.rollouts.loop import Run
from jaxpomdp.tracing.settings import checked_setting, settings_of
from jaxpomdp.views.view import is_traced


def _classes(holder: Any) -> tuple[type, ...]:
    parts = (getattr(holder, field.name) for field in dataclasses.fields(holder)) if _is_dataclass(holder) else ()
    return (type(holder), *(kind for part in filter(_is_dataclass, parts) for kind in _classes(part)))


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _names(holder: Any) -> str:
    """Of its class and its parts' classes.

    They are the keys of a run's `classes`, and so a part of its tree. JAX takes the trees of two dataclasses with as
    many fields for equal, so without them a user's `jit` would now and then run the program of another class.
    """
    return "-".join(kind.__name__ for kind in _classes(holder))


@jax.custom_jvp
def _without_gradient(values: Any) -> Any:
    return values


@functools.partial(_without_gradient.defjvp, symbolic_zeros=True)
def _refused(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A run cannot be differentiated in a setting or in its start: they act on it through sampled actions, which a "
        "gradient does not see. Give each learner its own value, and compare them."
    )


def _refusing_gradients(function: Callable) -> Callable:
    """In whatever it takes from outside: its arguments, and the values that a user's code has closed over."""

    @functools.wraps(function)
    def guarded(*arguments: Any) -> Any:
        traced, like = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        taken = [_without_gradient(value) if is_traced(value) else value for value in traced.consts]
        return jax.tree.unflatten(jax.tree.structure(like), jax.core.eval_jaxpr(traced.jaxpr, taken))

    return guarded


class _Given(NamedTuple):
    """As the engine takes them."""

    environment: Prepared
    settings: dict[str, Any]
    learner: Ready


def _ready(environment: Any, learner: Any, learners: int, copies: int) -> _Given:
    def for_each(name: str, value: Any, kind: Any) -> Any:
        if np.shape(value) not in ((), (learners,)):
            raise ValueError(f"The setting {name} must be one number, or have one for each of {learners} learners.")
        value = value if is_traced(value) else np.asarray(value)
        return (jnp if is_traced(value) else np).broadcast_to(value.astype(kind), learners)

    world, own = prepared(environment, needs_messages=needs_messages(learner)), {}
    for name, (field, value) in settings_of(learner).items():
        value = (
            jnp.asarray(value)
            if any(map(is_traced, jax.tree.leaves(value)))
            else checked_setting(field, value, name, is_axis=False)
        )
        own[name] = for_each(name, value, np.float32)
    kinds = {
        name: np.int32 if jnp.issubdtype(value.dtype, jnp.integer) else np.float32
        for name, value in world.settings.items()
    }
    settings = {name: for_each(name, value, kinds[name]) for name, value in world.settings.items()}
    single = with_settings(ready_learner(learner, world, copies), dict.fromkeys(own, 0.0))
    spread = jax.tree.map(
        lambda leaf: (leaf if is_traced(leaf) else np.asarray(leaf))[..., None].repeat(learners, -1), single
    )
    return _Given(world, settings, with_settings(spread, own))


def _of_run(environment: Any, learner: Any, run: Run) -> _Given:
    if "learner-" + _names(learner) not in run.classes:
        raise ValueError(
            f"This run was begun for another class of learner, or of part, than this {type(learner).__name__} has. "
            "Pass the learner that `init` was given."
        )
    *copies, learners = run.key[0].shape
    return _ready(environment, learner, learners, *copies or [1])


@_refusing_gradients
def _begun(*arguments: Any) -> Run:
    return inside_jit.within_any_map(_first_run, *arguments)


def _first_run(given: _Given, seed: Any, index: jax.Array, start: Any) -> Run:
    run = engine.begin(*given, seed, index)
    if start is None:
        return run
    start = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], len(index))), start)
    return run._replace(
        learner=call(given.learner, "start_from", run.learner, start, jnp.zeros(len(index), jnp.float32))
    )


@jax.numpy_rank_promotion("allow")
def init(
    environment: Any, learner: Any, key: jax.Array | int, learners: int, *, copies: int | None = None, start: Any = None
) -> Run:
    """Make learners at their start.

    Args:
        environment: what `jaxpomdp.environment` gives, or one of your own. A parameter that it declares as one number
            may be an array [learner].
        learner: each of its settings is one number, or an array [learner]. Either may be traced.
        key: a JAX key. With a whole number, the learners draw what those of `sweep(seed=key)` do.
        learners: how many.
        copies: of the environment, for each learner. By default 1, or what a network's learner asks for.
        start: a policy to begin from: a `Policy`, a table [message, action], or tables [learner, message, action].

    Returns:
        The run: a pytree whose arrays all end in the axis of learners.
    """
    learners = whole_number("learners", learners)
    given = _ready(
        environment, learner, learners, usual_copies(learner) if copies is None else whole_number("copies", copies)
    )
    if isinstance(key, numbers.Integral):
        key = whole_number("The seed", key, least=0, most=2**64 - 1)
    seed: Any = (np.uint32(key % 2**32), np.uint32(key >> 32)) if isinstance(key, int) else streams.words_of(key)
    index: Any = np.arange(learners, dtype=np.uint32)
    if start is not None:
        like = jax.eval_shape(lambda: engine.policy(given.learner, engine.begin(*given, seed, index)))
        names = Memory(given.environment.outline.memory, *given.environment.names())
        start = start_of(start, names, given.environment, None if needs_messages(learner) else like)
        if jax.tree.leaves(start)[0].shape[-1] not in (1, learners):
            raise ValueError(f"start must be one policy, or one for each of the {learners:,} learners.")
    run = inside_jit.compiled(_begun, _classes(learner), given, seed, index, start)
    return run._replace(classes=dict.fromkeys(("environment-" + _names(environment), "learner-" + _names(learner))))


@_refusing_gradients
def _advanced(given: _Given, run: Run, blocks: jax.Array) -> Run:
    return inside_jit.on_each_device(
        lambda own, run: inside_jit.advance(given.environment, own[0], own[1], run, blocks), given[1:], run
    )


def advance(environment: Any, learner: Any, run: Run, blocks: jax.Array | int) -> Run:
    """Train on. It compiles once, with or without a `jit` around it.

    Args:
        environment, learner: as given to `init`.
        run: what `init` or `advance` gave. Its axis of learners may be split among devices.
        blocks: how many of the learner's blocks, which may be a traced number. The default learner's is 1,000 steps on
            a small table.

    Returns:
        The run after those blocks.
    """
    count = blocks if hasattr(blocks, "dtype") else np.int32(whole_number("blocks", blocks, least=0, most=2**31 - 1))
    given = _of_run(environment, learner, run)
    target = "plain" if given.environment.on_host else networks.target(given.environment, given.learner)
    return inside_jit.compiled(_advanced, _classes(learner), given, run, count, target=target)


def _handed_in(given: _Given, run: Run) -> Any:
    found = inside_jit.on_each_device(engine.policy, given.learner, run)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), found)


def policies(environment: Any, learner: Any, run: Run) -> Any:
    """Read the policies that have been learned so far.

    Args:
        environment, learner, run: as for `advance`.

    Returns:
        Tables [learner, message, action]. For a network, an `Actor` whose arrays begin with the axis of learners.
    """
    return inside_jit.compiled(_handed_in, _classes(learner), _of_run(environment, learner, run), run)
