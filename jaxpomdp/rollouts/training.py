"""One pure loop of an environment and a learner, for a trailing axis of learners."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits
from jaxpomdp.numerics.streams import Purpose, Words
from jaxpomdp.numerics.sums import CompensatedSum
from jaxpomdp.numerics.xla import one_kernel
from jaxpomdp.protocols import Actor, BlockEnvironment, BlockLearner, State, Transition


class Run(NamedTuple):
    """All that changes as learners run. Every array ends in the axis of learners."""

    environment: State
    learner: State
    key: Words
    step: Words
    earned: CompensatedSum


def place(
    environment: BlockEnvironment, state: State, seed: Words, index: Bits, purposes: tuple[Purpose, Purpose]
) -> Run:
    """Put learners in `state` at the environment's start. `index` numbers their seeds."""
    zero = jnp.zeros_like(index)
    opening, key = (streams.stream(seed, index, purpose) for purpose in purposes)
    return Run(environment.begin(opening), state, key, (zero, zero), CompensatedSum.zeros(index.shape))


def begin(environment: BlockEnvironment, learner: BlockLearner, seed: Words, index: Bits) -> Run:
    state = learner.init(environment.num_messages, environment.num_actions, index.shape)
    return place(environment, state, seed, index, (Purpose.START, Purpose.TRAIN))


def advance(environment: BlockEnvironment, learner: BlockLearner, run: Run, blocks: Array, unroll: int = 1) -> Run:
    """Run on for `blocks` of the learner's blocks. How a run is cut into calls changes no bit of it."""
    size = learner.block_size(environment.num_messages, environment.num_actions)

    def block(_: Array, run: Run) -> Run:
        act = learner.actor(run.learner)
        if size == 1:
            moved, record = _step(environment, act, run, run.environment, 0)
            steps = environment.transitions(record)._replace(message=environment.observe(run.environment))
            earned = steps.reward
        else:
            moved, steps = sample(environment, act, run, size, unroll)
            earned = steps.reward.sum(axis=0)
        state = learner.update(run.learner, steps)
        return Run(moved, state, run.key, streams.later(run.step, size), run.earned.plus(earned))

    loop = functools.partial(jax.lax.fori_loop, 0, blocks, block, run)
    return one_kernel(loop) if size == 1 else loop()


def _step(environment: BlockEnvironment, act: Actor, run: Run, state: State, ahead: Array | int) -> tuple[State, Any]:
    noise = streams.noise(run.key, streams.later(run.step, ahead))
    return environment.move(noise.move, state, act(noise.act, environment.observe(state)))


def sample(
    environment: BlockEnvironment, act: Actor, run: Run, steps: int, unroll: int = 1
) -> tuple[State, Transition]:
    """Take `steps` steps with a fixed actor. The loop only samples; the transitions are put together after it."""
    step = functools.partial(_step, environment, act, run)
    moved, records = one_kernel(
        lambda: jax.lax.scan(step, run.environment, jnp.arange(steps, dtype=jnp.uint32), unroll=unroll)
    )
    block = environment.transitions(records)
    message = jnp.concatenate([environment.observe(run.environment)[None], block.next_message[:-1]])
    return moved, block._replace(message=message)
