"""Judging fixed policies by fresh rollouts, with no model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from jaxpomdp import estimators, simplex
from jaxpomdp.numerics import jackknife, streams, xla
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerPair, count_of, largest, pick, running_largest, sum_along
from jaxpomdp.numerics.jackknife import STRETCHES
from jaxpomdp.numerics.streams import Purpose, Words
from jaxpomdp.numerics.sums import Sums
from jaxpomdp.protocols import BlockEnvironment, Transition
from jaxpomdp.rollouts import loop

BLOCK = 250
UNIT = STRETCHES * BLOCK  # A test is a whole number of these steps long.
EXPLORATION = 0.2  # The test for a local maximum takes every action at least this often, relative to chance.
NEGLIGIBLE = 0.01  # An action with less than this share of the likeliest one's probability counts as given up.
FAR_LONGER = 2  # Than the longest episode that ended. Of n with exponential lengths, that has a chance of about 2 / n².
SIGNIFICANCE = 0.01  # The chance of finding some advantage positive where none is.


class Tally(NamedTuple):
    """Sums over episodes."""

    reward: PerLearner
    steps: PerLearner
    terminated: PerLearner
    episodes: PerLearner


class Rollouts(NamedTuple):
    """All but the last three have a leading axis of stretches."""

    sums: Sums
    size: PerLearner  # Σ |r|, of the rewards as the sums have them.
    finished: Tally
    unfinished: Tally
    longest: PerLearner  # Of the finished episodes.
    offset: PerLearner  # Taken off every reward in the sums.


def follow(
    environment: BlockEnvironment,
    policy: PerPair,
    seed: Words,
    index: Bits,
    blocks: Array,
    discount: Array,
    explore: Array,
) -> Rollouts:
    """Follow `policy` for STRETCHES times `blocks` blocks, with no action below `explore` times its uniform chance.

    That leaves a row that mixes all its actions as it is. With `explore` = 1 the uniform policy is followed instead.
    Under the objective "average" one more block comes first. It leaves the start behind, and its median reward is the
    offset. Where the policy is mostly followed, an action that it has given up adds its reward to no other's return.
    """
    (messages, actions, *_), episodic = policy.shape, environment.outline.objective.episodic
    offered = environment.outline.offered(messages, actions)[..., None]
    uniform = (offered / offered.sum(axis=1, keepdims=True)).astype(np.float32)
    lifted = jnp.maximum(jnp.where(explore < 1, policy, 0), explore * uniform)
    choose = simplex.sampler(lifted / sum_along(lifted, 1))
    given_up = ((policy < NEGLIGIBLE * largest(policy, 1)) & (explore > 0) & (explore < 1)).reshape(-1, *index.shape)
    opening, key = (streams.stream(seed, index, purpose) for purpose in (Purpose.TEST_START, Purpose.TEST))
    zeros, zero = jnp.zeros_like(policy), jnp.zeros_like(policy[0, 0])
    nothing = Tally(zero, zero, zero, zero)

    def block(number: Array, carry: tuple) -> tuple:
        (state, step, trace), found = carry
        state, steps = loop.sample(environment, lambda bits, message: choose(bits[0], message), state, key, step, BLOCK)
        if environment.has_episodes:
            found = xla.one_kernel(lambda: _with_episodes(found, steps))
        warming = number < 0
        offset = xla.if_any(warming, lambda: jnp.where(warming, _middle(steps.reward), found.offset), found.offset)
        centred = steps.reward - offset
        passed = jnp.where(pick(given_up, steps.message * actions + steps.action), 0, centred)
        trace, added = estimators.block_sums(
            trace, steps._replace(reward=centred), discount, episodic=episodic, passed=passed
        )
        totals = (found.sums, found.size)
        totals = jax.tree.map(
            lambda old, new: jnp.where(warming, old, old + new), totals, (added, jnp.abs(passed).sum(axis=0))
        )
        found = found._replace(sums=totals[0], size=totals[1], offset=offset)
        return (state, streams.later(step, BLOCK), jnp.where(warming, 0, trace)), found

    def stretch(carry: tuple, first: Array) -> tuple[tuple, tuple]:
        fresh = Rollouts(Sums(zeros, zeros, zeros, zero, zero), zero, nothing, *carry[1])
        place, found = jax.lax.fori_loop(first, blocks, block, (carry[0], fresh))
        return (place, found[3:]), found[:3]

    place = (environment.begin(opening), (jnp.zeros_like(index), jnp.zeros_like(index)), zeros)
    firsts = jnp.where((jnp.arange(STRETCHES) == 0) & (blocks > 0) & (not episodic), -1, 0).astype(jnp.int32)
    (_, last), stretches = jax.lax.scan(stretch, (place, (nothing, zero, zero)), firsts)
    return Rollouts(*stretches, *last)


def _middle(rewards: Array) -> PerLearner:
    """The median of three rewards from late in the block."""
    first, second, third = rewards[-1], rewards[-len(rewards) // 4], rewards[-len(rewards) // 2]
    return jnp.clip(third, jnp.minimum(first, second), jnp.maximum(first, second))


def _with_episodes(found: Rollouts, steps: Transition) -> Rollouts:
    """An episode counts once it has ended."""
    time = jnp.arange(1.0, len(steps.reward) + 1, dtype=jnp.float32)[:, None]
    done, going = jnp.broadcast_to(steps.done, steps.reward.shape), found.unfinished
    last, ends = (time * done).max(axis=0), count_of(done)
    before, after = (jnp.where(side, steps.reward, 0).sum(axis=0) for side in (time <= last, time > last))
    terminated = count_of(done & ~steps.truncated)
    added = Tally((ends > 0) * going.reward + before, (ends > 0) * going.steps + last, terminated, ends)
    ended_at = jnp.concatenate([-going.steps[None], jnp.where(done, time, -jnp.inf)])
    lengths = jnp.where(done, time - running_largest(ended_at)[:-1], 0)
    return found._replace(
        finished=Tally(*map(jnp.add, found.finished, added)),
        unfinished=going._replace(
            reward=(ends == 0) * going.reward + after, steps=(ends == 0) * going.steps + len(time) - last
        ),
        longest=jnp.maximum(found.longest, lengths.max(axis=0)),
    )


class Measured(NamedTuple):
    value: np.ndarray  # Under the environment's objective.
    standard_error: np.ndarray
    average_reward: np.ndarray
    return_per_episode: np.ndarray
    length: np.ndarray
    terminated: np.ndarray
    share: np.ndarray  # [message, learner]


@np.errstate(all="ignore")  # A failed learner's NaN passes through.
def measured(rollouts: Rollouts, episodic: bool) -> Measured:
    """On the host, which saves compiling some fifty small kernels.

    The last episode has not ended. It counts as it stands if it is the longest, so that a policy that never finishes
    is not judged by those episodes in which it did. If it is far the longest, it may never end, so no error is known.
    """
    sums, finished, counts = (
        rollouts.sums,
        np.array(rollouts.finished, float),
        rollouts.unfinished.steps > rollouts.longest,
    )
    finished[:, -1] += np.where(counts, np.array([*rollouts.unfinished[:3], counts]), 0)
    reward, steps, terminated, count = (jackknife.leaving_one_out(part) for part in finished)
    rate = rollouts.offset + jackknife.leaving_one_out(sums.reward.astype(float)) / jackknife.leaving_one_out(
        sums.steps
    )
    value = reward / count if episodic else rate
    error = np.where(np.isnan(value[1:]).any(axis=0), np.inf, jackknife.standard_error(value))
    if episodic:
        error = np.where(rollouts.unfinished.steps > FAR_LONGER * rollouts.longest, np.inf, error)
    share = sums.visits.sum(axis=(0, 2)) / sums.steps.sum(axis=0)
    value = np.where(np.isnan(rate[0]), np.nan, value[0])
    return Measured(value, error, rate[0], reward[0] / count[0], steps[0] / count[0], terminated[0] / count[0], share)


class Verdict(NamedTuple):
    advantage: np.ndarray
    advantage_error: np.ndarray
    done: np.ndarray
    undecided: np.ndarray


@np.errstate(all="ignore")
def verdict(rollouts: Rollouts, policy: np.ndarray, gained: np.ndarray, episodic: bool) -> Verdict:
    """The paper's test [11] with standard errors. `gained` is the policy's value less the uniform policy's.

    With no Q - V significantly positive, a learner is done only if the test could have seen a slope worth climbing.
    The slope towards the greedy policy, at the upper end of its interval, must be less than the learner has gained,
    and less than the mean size of its rewards.
    """
    sums = rollouts.sums
    found = jackknife.advantages(sums, np.where(policy < NEGLIGIBLE * policy.max(axis=1, keepdims=True), 0, policy))
    critical = -special.stdtrit(STRETCHES - 1, SIGNIFICANCE / (policy.shape[0] * policy.shape[1]))
    positive = (found.advantage > critical * found.advantage_error + 1e-5 * np.abs(found.action_value)).any(axis=(0, 1))
    clock = rollouts.finished.episodes.sum(axis=0) if episodic else sums.steps.sum(axis=0)
    slope = _steepest(found, sums.visits.sum(axis=(0, 2)) / clock)
    size = rollouts.size.sum(axis=0) / clock
    seen = (slope < gained) & (slope <= size + 1e-6 * gained)
    return Verdict(found.advantage, found.advantage_error, ~positive & seen, ~positive & ~seen)


def _steepest(found: jackknife.Advantages, visits: np.ndarray) -> np.ndarray:
    """Σ_m visits(m) max_a (Q - V), plus two standard errors. The visits are per step, or per episode.

    A pair too rare for an error counts as 0, with an interval as wide as any other pair's advantage or error.
    """
    known = np.isfinite(found.advantage_error)
    advantage, error = (np.where(known, part, 0) for part in (found.advantage, found.advantage_error))
    error = np.where(
        known | np.isnan(found.advantage), error, np.maximum(error, np.abs(advantage)).max(axis=(0, 1)) / 2
    )
    chosen = (advantage + 2 * error).argmax(axis=1, keepdims=True)
    advantage, error = (visits * np.take_along_axis(part, chosen, axis=1)[:, 0] for part in (advantage, error))
    return advantage.clip(min=0).sum(axis=0) + 2 * np.sqrt((error**2).sum(axis=0))
