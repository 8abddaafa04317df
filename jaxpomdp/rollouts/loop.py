"""The training loop of one learner. It is the definition: `jaxpomdp._fast` is held to it by a test.

The environment is a `Prepared` one, and the learner is what `ready_learner` gives.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, Index, PerLearner, gather, in_range, largest, smallest, where
from jaxpomdp.numerics.keys import key_of
from jaxpomdp.numerics.streams import Purpose, Words
from jaxpomdp.numerics.sums import CompensatedSum
from jaxpomdp.protocols import Actor, Flag, Mask, Observation, State, Transition


class Seen(NamedTuple):
    """Enough to tell whether a learner has had anything to learn from."""

    lowest: PerLearner  # Of the rewards.
    highest: PerLearner
    ended: Flag  # Whether an episode has.


class Run(NamedTuple):
    """All that changes as a learner runs. For many learners, every array ends in their axis.

    With copies of the environment, the arrays of `environment`, `carry` and `key` have an axis of those before it.
    """

    environment: State
    learner: State
    key: Words
    step: Words  # The steps that each copy has taken, as the low and the high word.
    earned: CompensatedSum
    seen: Seen
    carry: Any = None  # Of an `Actor`.
    unknown: PerLearner | None = None  # The steps whose observation had no message of its own, if there can be any.
    classes: Any = None  # In a user's own loop: see `training.py`.


class Acting(NamedTuple):
    """A policy as the loop takes it."""

    first_carry: Any
    step: Callable[[Words, Observation, Any, Mask | None], tuple[Index, Any]]
    sees_masks: bool

    @staticmethod
    def of(actor: Actor) -> "Acting":
        return Acting(actor.start(), lambda bits, *given: actor.step(key_of(bits, fast=True), *given), True)

    @staticmethod
    def by_table(act: Callable[[Words, Index], Index]) -> "Acting":
        return Acting(None, lambda bits, message, *_: (act(bits, message), None), False)


def acting(learner: Any, state: State) -> Acting:
    """Find how a learner acts.

    Args:
        learner: a ready one.
        state: its state.

    Returns:
        Its own `act`, or its actor's step.
    """
    if learner.needs_messages:
        return Acting.by_table(lambda bits, message: learner.act(bits, state, message))
    return Acting.of(learner.policy(state))


def checked_step(environment: Any, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
    """Take a step, in which an action that is out of range or not offered turns the reward into NaN.

    Args:
        environment: a prepared one.
        bits: two random words.
        state: the environment's.
        action: its index.

    Returns:
        The next state and the step.
    """
    action, valid = in_range(action, environment.num_actions)
    if (mask := environment.mask(state)) is not None:
        valid &= gather(mask, action)
    moved, made = environment.step(bits, state, action)
    return moved, made._replace(reward=jnp.where(valid, made.reward, jnp.nan))


def sample(
    environment: Any, policy: Acting, state: State, carry: Any, key: Words, step: Words, steps: int
) -> tuple[tuple[State, Any], Transition]:
    """Take steps in one copy of the environment.

    Args:
        environment: a prepared one.
        policy: how to act.
        state, carry: of the environment and of the policy.
        key, step: the words of the random stream, and the count of steps so far.
        steps: how many.

    Returns:
        The next state and carry, and the transitions [step, ...].
    """

    def one(place: tuple[State, Any], ahead: Array) -> tuple[tuple[State, Any], Transition]:
        (state, carry), noise = place, streams.noise(key, streams.later(step, ahead))
        observation, mask = environment.observe(state), environment.mask(state) if policy.sees_masks else None
        action, next_carry = policy.step(noise.act, observation, carry, mask)
        moved, made = checked_step(environment, noise.move, state, action)
        made = made._replace(message=observation, mask=mask, carry=carry)
        return (moved, where(made.done, policy.first_carry, next_carry)), made

    return jax.lax.scan(one, (state, carry), jnp.arange(steps, dtype=jnp.uint32))


def sample_copies(
    environment: Any, policy: Acting, state: State, carry: Any, key: Words, step: Words, steps: int
) -> tuple[tuple[State, Any], Transition]:
    """Take steps in all copies of the environment.

    Args:
        environment, policy, step, steps: as for `sample`.
        state, carry, key: their arrays are [..., copy].

    Returns:
        The next states and carries, and the transitions [step, copy, ...].
    """
    one_copy = functools.partial(sample, environment, policy, step=step, steps=steps)
    return jax.vmap(one_copy, -1, (-1, 1))(state, carry, key)


def opened(environment: Any, first_carry: Any, bits: Words) -> tuple[State, Any]:
    """Begin an episode in each copy.

    Args:
        environment: a prepared one.
        first_carry: the policy's.
        bits: two random words, each [copy].

    Returns:
        The states and the carries, as [..., copy].
    """
    return jax.vmap(lambda own: (environment.init(own), first_carry), out_axes=-1)(bits)


def example_block(environment: Any, actor: Actor, steps: int, copies: int) -> Transition:
    """Make something of the shape that an actor's learner is given.

    Args:
        environment: a prepared one.
        actor: the learner's policy.
        steps, copies: the block's size.

    Returns:
        Transitions [step, copy, ...].
    """
    environment = environment.with_settings({name: values[0] for name, values in environment.settings.items()})
    policy, bits = Acting.of(actor), (jnp.zeros(copies, jnp.uint32),) * 2
    state, carry = opened(environment, policy.first_carry, bits)
    return sample_copies(environment, policy, state, carry, bits, (np.uint32(0),) * 2, steps)[1]  # type: ignore[arg-type]


def has_copies(learner: Any) -> bool:
    """Tell how a learner's blocks are laid out.

    Args:
        learner: a ready one.

    Returns:
        Whether they have an axis of copies.
    """
    return learner.outline.copies > 1 or not learner.needs_messages


def begin(environment: Any, learner: Any, seed: Words, index: Bits) -> Run:
    """Start one learner.

    Args:
        environment: a prepared one.
        learner: a ready one.
        seed: the two words of the run's seed.
        index: the number of this learner's seed.

    Returns:
        Its run.
    """
    own, opening, key = (streams.stream(seed, index, use) for use in (Purpose.LEARNER, Purpose.START, Purpose.TRAIN))
    keyed = {"key": own} if learner.takes_key else {}
    state = learner.init(environment.num_messages, environment.num_actions, **keyed)
    if has_copies(learner):
        opening, key = (streams.of_copies(words, learner.outline.copies) for words in (opening, key))
        world, carry = opened(environment, acting(learner, state).first_carry, opening)
    else:
        world, carry = environment.init(opening), None
    zero, far = jnp.zeros_like(index), jnp.float32(jnp.inf)
    unknown = jnp.float32(0) if environment.can_be_unknown else None
    return Run(world, state, key, (zero, zero), CompensatedSum.zeros(()), Seen(far, -far, zero > 0), carry, unknown)


def sample_actor(environment: Any, actor: Actor, *place_and_steps: Any) -> tuple[tuple[State, Any], Transition]:
    """Follow an actor in all copies of the environment.

    Args:
        environment: a prepared one.
        actor: the policy.
        place_and_steps: the remaining arguments of `sample_copies`.

    Returns:
        What that gives.
    """
    return sample_copies(environment, Acting.of(actor), *place_and_steps)


def advance(environment: Any, learner: Any, run: Run, blocks: Array | int, follow: Callable = sample_actor) -> Run:
    """Train one learner on. How a run is cut into calls changes no bit of it.

    Args:
        environment: a prepared one.
        learner: a ready one.
        run: its run so far.
        blocks: how many of the learner's blocks.
        follow: `sample_actor`, or a faster form of it.

    Returns:
        The run after those.
    """
    size = learner.block_size(environment.num_messages, environment.num_actions)
    take: Callable = sample_copies if has_copies(learner) else sample
    take = take if learner.needs_messages else follow

    def block(_: Array, run: Run) -> Run:
        policy = acting(learner, run.learner) if learner.needs_messages else learner.policy(run.learner)
        (world, carry), steps = take(environment, policy, run.environment, run.carry, run.key, run.step, size)
        is_single = size == 1 and learner.needs_messages
        state = learner.update(run.learner, jax.tree.map(lambda column: column[0], steps) if is_single else steps)
        run = tallied(environment, run, steps)
        return run._replace(environment=world, carry=carry, learner=state, step=streams.later(run.step, size))

    return jax.lax.fori_loop(0, blocks, block, run)


def tallied(environment: Any, run: Run, steps: Transition) -> Run:
    """Count steps.

    Args:
        environment: a prepared one.
        run: of one learner or of many.
        steps: [..., *learner], whatever their leading axes.

    Returns:
        The run with what they earned and showed added.
    """
    learners, copies = run.step[0].shape, run.key[0].shape

    def extreme(which: Callable[[Array, int], Array], so_far: Any, column: Any) -> Array:
        """Over the steps first, which keeps the other axes in vectors, and then over the copies."""
        of_copies = which(jnp.reshape(column, (-1, *copies)), 0)
        return which(jnp.concatenate([so_far[None], of_copies.reshape(-1, *learners)]), 0)[0]

    def total(column: Array) -> PerLearner:
        return jnp.reshape(column, (-1, *learners)).sum(axis=0, dtype=jnp.float32)

    lowest, highest, ended = run.seen
    return run._replace(
        earned=run.earned.plus(total(steps.reward)),
        seen=Seen(
            extreme(smallest, lowest, steps.reward),
            extreme(largest, highest, steps.reward),
            extreme(largest, ended, steps.done) if environment.has_episodes else ended,
        ),
        unknown=None if run.unknown is None else run.unknown + total(environment.is_unknown(steps.message)),
    )
