"""Judging fixed policies by fresh rollouts, with no model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from jaxpomdp import estimators, simplex
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerPair
from jaxpomdp.numerics.jackknife import STRETCHES, advantages
from jaxpomdp.numerics.streams import Purpose, Words
from jaxpomdp.numerics.sums import CompensatedSum, Sums
from jaxpomdp.protocols import BlockEnvironment
from jaxpomdp.rollouts import training

BLOCK = 250
UNIT = STRETCHES * BLOCK  # A test is a whole number of these steps long.
EXPLORATION = 0.02  # The share of random actions in the test for a local maximum, which must try them all.
NEGLIGIBLE = 0.01  # An action with less than this share of the likeliest one's probability counts as given up.
SIGNIFICANCE = 0.01  # The chance of finding some advantage positive where none is.


class Rollouts(NamedTuple):
    sums: Sums
    offset: PerLearner  # Taken off every reward in the sums.
    episodes: PerLearner


class Assessment(NamedTuple):
    mean_reward: np.ndarray
    mean_reward_error: np.ndarray
    return_per_episode: np.ndarray
    advantage: np.ndarray
    advantage_error: np.ndarray
    done: np.ndarray  # The paper's test [11] with standard errors: no Q(m, a) - V(m) is significantly positive.


def follow(
    environment: BlockEnvironment,
    policy: PerPair,
    seed: Words,
    index: Bits,
    blocks: Array,
    discount: Array,
    explore: Array,
) -> Rollouts:
    """Follow `policy`, with a share `explore` of random actions, for STRETCHES times `blocks` blocks from the start."""
    actions = policy.shape[1]
    choose = simplex.sampler((1 - explore) * policy + explore / actions)
    zeros = jnp.zeros_like(policy)
    nothing = Sums(zeros, zeros, zeros, zeros[0, 0], zeros[0, 0])

    def block(_: Array, carry: tuple) -> tuple:
        run, sums, episodes = carry
        moved, steps = training.sample(environment, lambda bits, message: choose(bits[0], message), run, BLOCK)
        trace, offset = run.learner
        offset = jnp.where((run.step[0] | run.step[1]) == 0, steps.reward[0], offset)
        steps = steps._replace(reward=steps.reward - offset)
        trace, added = estimators.block_sums(trace, steps, discount)
        run = run._replace(environment=moved, learner=(trace, offset), step=streams.later(run.step, BLOCK))
        return run, jax.tree.map(jnp.add, sums, added), episodes.plus(jnp.sum(steps.done, axis=0))

    def stretch(carry: tuple, _: None) -> tuple[tuple, Sums]:
        run, sums, episodes = jax.lax.fori_loop(0, blocks, block, (carry[0], nothing, carry[1]))
        return (run, episodes), sums

    run = training.place(environment, (zeros, zeros[0, 0]), seed, index, (Purpose.TEST_START, Purpose.TEST))
    (run, episodes), sums = jax.lax.scan(stretch, (run, CompensatedSum.zeros(index.shape)), length=STRETCHES)
    return Rollouts(sums, run.learner[1], episodes.value)


def assess(rollouts: Rollouts, policy: PerPair) -> Assessment:
    """Work out estimates and errors on the host, which saves compiling some fifty small kernels."""
    (sums, offset, episodes), table = jax.device_get((rollouts, policy))
    with np.errstate(all="ignore"):  # A failed learner's NaN passes through.
        found = advantages(sums, np.where(table < NEGLIGIBLE * table.max(axis=1, keepdims=True), 0, table))
        mean_reward = offset.astype(float) + found.mean_reward
        per_episode = mean_reward * sums.steps.sum(axis=0) / np.where(episodes > 0, episodes, np.nan)
    critical = -special.stdtrit(STRETCHES - 1, SIGNIFICANCE / (table.shape[0] * table.shape[1]))
    rounding = 1e-5 * np.abs(found.action_value)
    positive = (found.advantage > critical * found.advantage_error + rounding).any(axis=(0, 1))
    # A learner that has seen one reward only may have found a steady best, or may have found nothing yet.
    done = ~positive & sums.returns.any(axis=(0, 1, 2))
    return Assessment(mean_reward, found.mean_reward_error, per_episode, found.advantage, found.advantage_error, done)
