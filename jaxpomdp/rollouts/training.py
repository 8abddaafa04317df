"""The whole run as pure functions, for many learners at once. They compose with your own `jit`, `scan` and sharding.

`environment` is what `jaxpomdp.environment` gives, or one of your own. Every array of a run ends in the axis of
learners, which never communicate. A learner's settings may be traced, and may have one value for each learner.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.numerics import streams, xla
from jaxpomdp.numerics.indexing import PerPair
from jaxpomdp.protocols import BlockEnvironment, BlockLearner
from jaxpomdp.rollouts import loop
from jaxpomdp.rollouts.loop import Run
from jaxpomdp.rollouts.user_code import as_block_environment, as_block_learner, with_settings


def _ready(environment: Any, learner: Any, learners: int, copies: int) -> tuple[BlockEnvironment, BlockLearner]:
    if hasattr(environment, "transitions") and not isinstance(environment, BlockEnvironment):
        raise TypeError("A model cannot be stepped as it is. Pass jaxpomdp.environment(model, objective).")
    environment = as_block_environment(environment)
    return environment, with_settings(as_block_learner(learner, environment, copies), {}, (learners,))


def _of_run(environment: Any, learner: Any, run: Run) -> tuple[BlockEnvironment, BlockLearner]:
    *copies, learners = run.key[0].shape
    return _ready(environment, learner, learners, *copies or [1])


def init(environment: Any, learner: Any, key: jax.Array | int, learners: int, *, copies: int = 1) -> Run:
    """Learners at their start. With a whole number for `key`, they draw what those of `sweep(seed=key)` do."""
    learners, copies = whole_number("learners", learners), whole_number("copies", copies)
    seed = (jnp.uint32(key % 2**32), jnp.uint32(key >> 32)) if isinstance(key, int) else streams.words_of(key, ())
    return loop.begin(*_ready(environment, learner, learners, copies), seed, jnp.arange(learners, dtype=jnp.uint32))


def advance(environment: Any, learner: Any, run: Run, blocks: jax.Array | int) -> Run:
    """The run after `blocks` more of the learner's blocks, which may be a traced number.

    The default learner's block is 1,000 steps. That of the other built-in ones is a single step.
    """

    def advanced(run: Run) -> Run:
        with xla.tracing_for("plain" if jax.default_backend() == "cpu" else "wide"):
            return loop.advance(*_of_run(environment, learner, run), run, blocks)

    if (width := _tile_width(environment, learner, run)) is None:
        return advanced(run)
    tiles = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], leaf.shape[-1] // width, width), -2, 0), run
    )
    moved = jax.lax.map(advanced, tiles)
    return jax.tree.map(lambda new, old: jnp.moveaxis(new, 0, -2).reshape(old.shape), moved, run)


def _tile_width(environment: Any, learner: Any, run: Run) -> int | None:
    """On one CPU device, learners that are all alike take turns in equal tiles, whose blocks stay in the cache."""
    learners, copies = run.step[0].size, run.key[0].size // run.step[0].size
    differ = any(getattr(leaf, "shape", ())[-1:] == (learners,) for leaf in jax.tree.leaves(learner))
    if differ or getattr(environment, "on_host", False) or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return None
    if learners <= (most := max(1, loop.TILE // copies)):
        return None
    return next((width for width in range(most, most // 2, -1) if learners % width == 0), None)


def policies(environment: Any, learner: Any, run: Run) -> PerPair:
    """The policies learned so far, as [learner, message, action]."""
    return jnp.moveaxis(_of_run(environment, learner, run)[1].policy(run.learner), -1, 0)
