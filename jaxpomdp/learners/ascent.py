"""One ascent of the default learner: the paper's estimator and projected step, made free of any scale.

Times below are in units of 10⁵ steps. The constants were fitted together on some fifty models of many kinds, most
by an evolution strategy; docs/method.md gives the reason for each departure from the paper.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxpomdp import estimators, simplex
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, sum_along
from jaxpomdp.numerics.sums import Sums
from jaxpomdp.protocols import Transition

UNIT = 1e5
SPARSITY_POWER, CORRELATION_POWER = 0.2, 0.1  # How the horizon grows with rare rewards, and with slow ones.
ACTIONS_POWER = 0.2  # How the step grows with the number of actions.
# With many messages each row sees few steps at first, and long early steps fix it on noise. So for each message
# past the first FEW_MESSAGES, the step's schedule starts DELAY steps further on.
FEW_MESSAGES, DELAY = 16, 5000
BASELINE_RATE, SCALE_RATE = 0.35, 1.0  # As shares of the rate of forgetting.
POOLING = 0.4  # The share of a row's scale that comes from all rows.
LONGEST_STEP = 40.0  # In units of that scale.
AVERAGING = 2.25  # Averages cover about the last 1 / AVERAGING of an ascent,
LONGEST_AVERAGE = 1e4  # but no more blocks than this, past which float32 would drop their increments.
PUSH, NOISE = 0.85, 0.16  # The last step's length, and the mean advantage that it takes for noise.
LEAST_FLOOR = 3e-4  # The reported policy keeps this share of all actions, so that it cannot stick for ever.


class Ascent(NamedTuple):
    policy: PerPair  # The one that acts.
    trace: PerPair  # B
    sums: Sums  # These and the next two forget the past, at a rate that falls.
    deviation: PerLearner  # Σ |r - R|
    squares: PerLearner  # Σ (r - R)²
    discount: PerLearner
    mean_reward: PerLearner  # R
    baseline: PerMessage  # V(m), smoothed.
    scale: PerMessage  # The mean square of the row's advantages.
    age: Int[Array, "*learners"]  # In blocks.
    # Averages over the later part of the ascent.
    average: PerPair  # Of the policy, without its floor.
    drift: PerPair  # Of the scaled advantage.
    earned: PerLearner  # Of the blocks' mean rewards,
    variance: PerLearner  # and of their squared deviations.

    @property
    def span(self) -> PerLearner:
        """How many blocks those averages are worth."""
        return jnp.clip(self.age.astype(jnp.float32) / AVERAGING, 1, LONGEST_AVERAGE)


def start(policy: PerPair) -> Ascent:
    table, scalar = jnp.zeros_like(policy), jnp.zeros_like(policy[0, 0])
    sums, rows = Sums(table, table, table, scalar, scalar), table[:, 0]
    return Ascent(
        policy,
        table,
        sums,
        scalar,
        scalar,
        scalar + 0.5,
        scalar,
        rows,
        rows,
        scalar.astype(jnp.int32),
        policy,
        table,
        scalar,
        scalar,
    )


def absorb(ascent: Ascent, block: Transition) -> Ascent:
    """Add steps to the sums. The baseline puts V in place of the tail that γ cuts off."""
    trace, added = estimators.block_sums(ascent.trace, block, ascent.discount, ascent.baseline)
    centred = block.reward - ascent.mean_reward
    return ascent._replace(
        trace=trace,
        sums=Sums(*map(jnp.add, ascent.sums, added)),
        deviation=ascent.deviation + jnp.abs(centred).sum(axis=0),
        squares=ascent.squares + (centred**2).sum(axis=0),
    )


def improve(
    ascent: Ascent, earned: PerLearner, block: int, *, step_size: Array, horizon: Array, window: Array, floor: Array
) -> Ascent:
    """Take one projected step after a block whose mean reward was `earned`."""
    sums, policy, age = ascent.sums, ascent.policy, ascent.age + 1
    actions, blocks = policy.shape[1], age.astype(jnp.float32)
    root = jnp.sqrt(blocks * (block / UNIT))
    forgetting = jnp.minimum(block / (window * root), 1)

    mean_reward = sums.reward / sums.steps
    centred, seen = sums.returns - mean_reward * sums.weights, sum_along(sums.visits, 1)
    value = _ratio_or_zero(sum_along(centred, 1), seen)
    advantage = (centred - sums.visits * value) / (sums.visits + 1)  # The 1 lets a lone old return fade.
    baseline = (
        ascent.baseline + (BASELINE_RATE * forgetting * (value - ascent.baseline[:, None]) * seen / (seen + 1))[:, 0]
    )
    share = seen[:, 0] / sums.steps

    square = sum_along(policy * advantage**2, 1)[:, 0]
    scale = ascent.scale + jnp.maximum(SCALE_RATE * forgetting, 1 / blocks) * (square - ascent.scale)
    pooled = (1 - POOLING) * scale + POOLING * sum_along(share * scale, 0)
    direction = jnp.clip(_ratio_or_zero(advantage, jnp.sqrt(pooled)[:, None]), -LONGEST_STEP, LONGEST_STEP)
    # A rare action's estimate is noisy, so it moves less. Projecting in the same metric keeps the fixed points.
    weights = jnp.sqrt(actions * policy)
    delayed = jnp.sqrt(root**2 + max(len(policy) - FEW_MESSAGES, 0) * DELAY / UNIT)
    length = jnp.minimum(step_size * (actions / 4) ** ACTIONS_POWER * (block / 250) / delayed, 0.5)
    policy = _projected(policy + length * weights * direction, floor / actions, weights)

    ascent = ascent._replace(age=age)
    rate, surprise = 1 / ascent.span, earned - ascent.earned
    bare = jnp.maximum(policy - 0.98 * floor / actions, 0)
    variance = (1 - rate) * (ascent.variance + rate * surprise**2)
    # For a reward that comes once in n steps, the first ratio is n / 4. The second is the rewards' correlation time.
    sparsity = jnp.clip(_ratio_or_zero(ascent.squares / sums.steps, (ascent.deviation / sums.steps) ** 2), 1, 1e3)
    correlation = jnp.clip(_ratio_or_zero(block * variance, ascent.squares / sums.steps), 1, block)
    steps_ahead = horizon * jnp.sqrt(root) * sparsity**SPARSITY_POWER * correlation**CORRELATION_POWER
    return ascent._replace(
        policy=policy,
        sums=Sums(*(jnp.exp(-forgetting) * part for part in sums)),
        deviation=jnp.exp(-forgetting) * ascent.deviation,
        squares=jnp.exp(-forgetting) * ascent.squares,
        discount=1 - 1 / jnp.maximum(steps_ahead, 1),
        mean_reward=mean_reward,
        baseline=baseline - sum_along(share * baseline, 0),
        scale=scale,
        average=ascent.average + rate * (bare / sum_along(bare, 1) - ascent.average),
        drift=ascent.drift + rate * (direction - ascent.drift),
        earned=ascent.earned + rate * surprise,
        variance=variance,
    )


def reported(ascent: Ascent, block: int) -> PerPair:
    """The averaged policy, after one last step along the advantages that have kept their sign.

    Noise holds bad actions a little above the floor. Their mean advantage stays negative, and this step removes them.
    Where the best policy mixes actions their mean advantages are near 0, and it does nothing.
    """
    reach = jnp.sqrt(jnp.sqrt(ascent.span * (AVERAGING * block / UNIT)))
    clear = jnp.sign(ascent.drift) * jnp.maximum(reach * jnp.abs(ascent.drift) - NOISE, 0)
    weights = jnp.sqrt(ascent.average)
    floor = LEAST_FLOOR / (reach**2 * ascent.average.shape[1])
    return _projected(ascent.average + PUSH * weights * clear, floor, weights)


def _projected(points: PerPair, floor: PerLearner, weights: PerPair) -> PerPair:
    policy = simplex.project(points, floor, 1, weights)
    return policy / sum_along(policy, 1)


def _ratio_or_zero(top: Array, bottom: Array) -> Array:
    """0 where the bottom is 0. Adding a small number to it instead would bring in a scale."""
    return jnp.where(bottom == 0, 0, top / bottom)
