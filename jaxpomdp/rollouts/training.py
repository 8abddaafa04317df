"""The whole run as pure functions, for many learners at once. They compose with your own `jit`, `scan` and sharding.

`environment` is what `jaxpomdp.environment` gives, or one of your own. Every array of a run ends in the axis of
learners, which never communicate. A learner's settings may be traced, and may have one value for each learner.
"""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.numerics import streams, xla
from jaxpomdp.numerics.indexing import PerPair
from jaxpomdp.protocols import BlockEnvironment, BlockLearner
from jaxpomdp.rollouts import loop
from jaxpomdp.rollouts.loop import Run
from jaxpomdp.rollouts.settings import checked_setting, settings_of
from jaxpomdp.rollouts.user_code import as_block_environment, as_block_learner, with_settings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Classes:
    """Those of the environment, the learner and their parts, as a part of a run's tree.

    JAX takes the trees of two dataclasses with as many fields for equal. Without this, a user's `jit` would now and
    then run the program that it compiled for another class.
    """

    environment: tuple[type, ...]
    learner: tuple[type, ...]


def _classes(holder: Any) -> tuple[type, ...]:
    parts = (getattr(holder, field.name) for field in dataclasses.fields(holder)) if _is_dataclass(holder) else ()
    return (type(holder), *(kind for part in filter(_is_dataclass, parts) for kind in _classes(part)))


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _ready(environment: Any, learner: Any, learners: int, copies: int) -> tuple[BlockEnvironment, BlockLearner]:
    if hasattr(environment, "transitions") and not isinstance(environment, BlockEnvironment):
        raise TypeError("A model cannot be stepped as it is. Pass jaxpomdp.environment(model, objective).")
    environment = as_block_environment(environment)
    for name, (field, value) in settings_of(learner).items():
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            checked_setting(field, np.unique(np.asarray(value)).tolist() if np.ndim(value) else value, name)
    return environment, with_settings(as_block_learner(learner, environment, copies), {}, (learners,))


def _of_run(environment: Any, learner: Any, run: Run) -> tuple[BlockEnvironment, BlockLearner]:
    if run.classes.learner != _classes(learner):
        raise ValueError(
            f"This run was begun for another class of learner, or of part, than this {type(learner).__name__} has. "
            "Pass the learner that `init` was given."
        )
    *copies, learners = run.key[0].shape
    return _ready(environment, learner, learners, *copies or [1])


def init(environment: Any, learner: Any, key: jax.Array | int, learners: int, *, copies: int = 1) -> Run:
    """Learners at their start, as a pytree whose arrays all end in the axis of learners.

    Args:
        environment: what `jaxpomdp.environment` gives, or one of your own.
        learner: each of its settings is one number, or has shape [learners].
        key: a JAX key. With a whole number, the learners draw what those of `sweep(seed=key)` do.
        learners: how many.
        copies: of the environment, for each learner.
    """
    learners, copies = whole_number("learners", learners), whole_number("copies", copies)
    if isinstance(key, numbers.Integral):
        key = whole_number("The seed", key, least=0, most=2**64 - 1)
    seed = (jnp.uint32(key % 2**32), jnp.uint32(key >> 32)) if isinstance(key, int) else streams.words_of(key, ())
    run = loop.begin(*_ready(environment, learner, learners, copies), seed, jnp.arange(learners, dtype=jnp.uint32))
    return run._replace(classes=Classes(_classes(environment), _classes(learner)))


def advance(environment: Any, learner: Any, run: Run, blocks: jax.Array | int) -> Run:
    """The run after `blocks` more of the learner's blocks, which may be a traced number.

    The default learner's block is 1,000 steps. That of the other built-in ones is a single step.

    Args:
        environment, learner: as given to `init`.
        run: what `init` or `advance` gave.
        blocks: how many.
    """
    ready, learners = _of_run(environment, learner, run), run.step[0].size
    width, on_cpu = loop.tile_width(*ready), jax.default_backend() == "cpu"

    def advanced(run: Run, settings: dict[str, jax.Array]) -> Run:
        with xla.tracing_for("plain" if on_cpu else "wide"):
            pair = ready[0], with_settings(ready[1], settings, run.step[0].shape)
            return loop.advance(*pair, run, blocks)

    if learners <= width or ready[0].on_host or not on_cpu or jax.device_count() > 1:
        return advanced(run, {})
    # On one CPU device the learners take turns in tiles, as in `sweep`.
    lanes = loop.in_tiles(learners, width)
    settings = {name: value for name, (_, value) in settings_of(learner).items() if np.ndim(value) == 1}
    tiles = jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., lanes], -2, 0), (run, settings))
    moved = jax.lax.map(lambda tile: advanced(*tile), tiles)
    return jax.tree.map(lambda leaf: jax.lax.collapse(jnp.moveaxis(leaf, 0, -2), -2)[..., :learners], moved)


def policies(environment: Any, learner: Any, run: Run) -> PerPair:
    """The policies learned so far, as [learner, message, action].

    Args:
        environment, learner, run: as for `advance`.
    """
    return jnp.moveaxis(_of_run(environment, learner, run)[1].policy(run.learner), -1, 0)
