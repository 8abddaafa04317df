"""One pure loop of an environment and a learner, for a trailing axis of learners."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpomdp.numerics import streams, xla
from jaxpomdp.numerics.indexing import Bits, PerLearner, gather, in_range, largest, smallest
from jaxpomdp.numerics.streams import Noise, Purpose, Words
from jaxpomdp.numerics.sums import CompensatedSum
from jaxpomdp.protocols import Actor, BlockEnvironment, BlockLearner, Flag, State, Transition, declares
from jaxpomdp.rollouts import fused

TILE = 128  # The lanes that a CPU core works on at once. docs/speed.md has the reason.
TILE_ENTRIES = 2**16  # A tile of larger tables is narrower, so that they stay in the cache.
# On a GPU: the steps in one turn of the sampling loop, which become one CUDA graph. And for learners of single steps,
# how many make a loop of known length, and one turn of it.
UNROLL, STRETCH, STEP_UNROLL = 10, 250, 2
Here = tuple[State, Array]  # An environment's state with its message, which a wrapper has often looked up already.


class Seen(NamedTuple):
    """Enough to tell whether a learner has had anything to learn from."""

    lowest: PerLearner  # Of the rewards.
    highest: PerLearner
    ended: Flag  # Whether an episode has.


class Run(NamedTuple):
    """All that changes as learners run. Every array ends in the axis of learners.

    With copies of the environment, `environment` and `key` have an axis of those before it.
    """

    environment: State
    learner: State
    key: Words
    step: Words  # The steps that each copy has taken, as the low and the high word.
    earned: CompensatedSum
    seen: Seen
    classes: Any = None  # In a user's own loop: see `training.Classes`.


def copies_of(learner: BlockLearner) -> int:
    return learner.outline.copies if hasattr(learner, "outline") else 1


def tile_width(environment: BlockEnvironment, learner: BlockLearner) -> int:
    """The learners in a CPU's tile. It does not depend on their number, so that a seed's bits cannot."""
    entries = environment.num_messages * environment.num_actions
    lanes = TILE if entries * TILE <= TILE_ENTRIES else 16 if entries <= TILE_ENTRIES else 1
    return max(1, lanes // copies_of(learner))


def in_tiles(learners: int, width: int) -> np.ndarray:
    """The learners' numbers, as [tile, place]. The last tile is padded with the last learner."""
    return np.arange(-(-learners // width) * width).clip(max=learners - 1).reshape(-1, width)


def begin(environment: BlockEnvironment, learner: BlockLearner, seed: Words, index: Bits) -> Run:
    """`index` numbers the learners' seeds."""
    learner_bits, opening, key = (
        streams.stream(seed, index, use) for use in (Purpose.LEARNER, Purpose.START, Purpose.TRAIN)
    )
    if (copies := copies_of(learner)) > 1:
        opening, key = streams.of_copies(opening, copies), streams.of_copies(key, copies)
    state = learner.begin(learner_bits, environment.num_messages, environment.num_actions)
    zero, far = jnp.zeros_like(index), jnp.full(index.shape, jnp.inf, jnp.float32)
    return Run(
        environment.begin(opening),
        state,
        key,
        (zero, zero),
        CompensatedSum.zeros(index.shape),
        Seen(far, -far, zero > 0),
    )


def advance(environment: BlockEnvironment, learner: BlockLearner, run: Run, blocks: Array | int) -> Run:
    """Run on for `blocks` of the learner's blocks. How a run is cut into calls changes no bit of it."""
    size, copies = learner.block_size(environment.num_messages, environment.num_actions), copies_of(learner)
    learners, checked = run.step[0].shape, not declares(learner, "trusted")
    learn: Any = learner.update if checked else learner.learn

    def block(_: Array, run: Run) -> Run:
        step: Any = tuple(jnp.tile(word, copies) for word in run.step) if copies > 1 else run.step
        if xla.target() == "fused":
            moved, steps, summed = fused.sampled(environment, learner, run.environment, run.learner, run.key, step)
            state = learn(run.learner, steps, summed)
        else:
            moved, steps = _block_of(environment, learner.actor(run.learner), checked, run, step, size)
            state = learn(run.learner, steps)
        return _tallied(run, steps)._replace(environment=moved, learner=state, step=streams.later(run.step, size))

    def stretch(_: Array, run: Run) -> Run:
        return jax.lax.fori_loop(0, STRETCH, block, run, unroll=STEP_UNROLL)

    def all_blocks() -> Run:
        lanes = as_lanes(run)
        if size == 1 and xla.for_gpu():
            return jax.lax.fori_loop(
                0, blocks % STRETCH, block, jax.lax.fori_loop(0, blocks // STRETCH, stretch, lanes)
            )
        return jax.lax.fori_loop(0, blocks, block, lanes)

    return _reshaped(xla.one_kernel(all_blocks) if size == 1 else all_blocks(), 1, (copies, *learners)[copies == 1 :])


def _block_of(
    environment: BlockEnvironment, act: Actor, checked: bool, run: Run, step: Words, size: int
) -> tuple[State, Transition]:
    if size > 1:
        return sample(environment, act, run.environment, run.key, step, size, checked=checked)
    message = environment.observe(run.environment)
    (moved, _), record = _step(environment, act, checked, (run.environment, message), streams.noise(run.key, step))
    return moved, _transitions(environment, record, message)


def as_lanes(run: Run) -> Run:
    """Within the loop, copies and learners are one axis of lanes, which compiles into longer vectors."""
    return _reshaped(run, run.key[0].ndim, (run.key[0].size,))


def _reshaped(run: Run, axes: int, lanes: tuple[int, ...]) -> Run:
    environment, key = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-axes], *lanes), (run.environment, run.key))
    return run._replace(environment=environment, key=key)


def _tallied(run: Run, steps: Transition) -> Run:
    """The run with these steps counted, whatever their leading axes."""
    learners, lanes = run.step[0].shape, run.key[0].shape

    def extreme(which: Callable[[Array, int], Array], so_far: Any, column: Any) -> Array:
        """Over the steps first, so that the lanes stay in vectors, and then over the copies."""
        of_lanes = which(jnp.reshape(column, (-1, *lanes)), 0)
        return which(jnp.concatenate([so_far[None], of_lanes.reshape(-1, *learners)]), 0)[0]

    def seen() -> Seen:
        lowest, highest, ended = run.seen
        return Seen(
            extreme(smallest, lowest, steps.reward),
            extreme(largest, highest, steps.reward),
            extreme(largest, ended, steps.done),
        )

    earned = run.earned.plus(jnp.reshape(steps.reward, (-1, *learners)).sum(axis=0))
    return run._replace(earned=earned, seen=xla.one_kernel(seen))


def _step(environment: BlockEnvironment, act: Actor, checked: bool, here: Here, noise: Noise) -> tuple[Here, Any]:
    state, message = here
    action, valid = act(noise.act, message), None
    if checked:
        action, valid = in_range(action, environment.num_actions)
        if environment.outline.offers is not None:
            offered = environment.outline.offered(environment.num_messages, environment.num_actions)
            valid &= gather(jnp.asarray(offered).ravel(), message * environment.num_actions + action)
    moved, record = environment.move(noise.move, state, action)
    return (moved, environment.observe(moved)), (record, valid)


def _transitions(environment: BlockEnvironment, record: tuple, message: Any = None) -> Transition:
    """An action that was out of range, or not offered, turns the reward into NaN."""
    steps, valid = environment.transitions(record[0]), record[1]
    return steps._replace(
        message=message, reward=steps.reward if valid is None else jnp.where(valid, steps.reward, jnp.nan)
    )


def sample(
    environment: BlockEnvironment, act: Actor, state: State, key: Words, step: Any, steps: int, *, checked: bool = False
) -> tuple[State, Transition]:
    """Take `steps` steps with a fixed actor. The loop only samples; the transitions are put together after it."""
    take = functools.partial(_step, environment, act, checked)

    def one(here: Here, ahead: Array) -> tuple[Here, Any]:
        return take(here, streams.noise(key, streams.later(step, ahead)))

    ahead, first = jnp.arange(steps, dtype=jnp.uint32), (state, environment.observe(state))
    if xla.for_gpu():  # The bits of the whole block come from one kernel.
        noise = streams.noise(key, streams.later(step, ahead[:, None]))
        (moved, _), records = jax.lax.scan(take, first, noise, unroll=UNROLL)
    else:
        (moved, _), records = xla.one_kernel(lambda: jax.lax.scan(one, first, ahead))
    block = _transitions(environment, records)
    return moved, block._replace(message=jnp.concatenate([first[1][None], block.next_message[:-1]]))
