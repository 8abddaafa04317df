"""The estimator's backward pass for several horizons at once, which is all the work that the default does per step."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpomdp.numerics.backward import of_next_step, summed_backward
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, pick, sum_along
from jaxpomdp.protocols import Transition

HORIZONS = 5
PerHorizon = Float[Array, "horizons *learners"]


class Rule(NamedTuple):
    """How a block's steps become returns. Every table has a lane for each copy of each learner."""

    discounts: PerHorizon  # Rising.
    centre: PerLearner  # R, which is taken off every reward.
    baseline: PerMessage  # V(m), which stands in for the tail that γ cuts off.
    passes: PerPair  # The weight of a step's reward in the returns of the steps before it.


class BlockSums(NamedTuple):
    visits: PerPair  # K
    rewards: PerPair  # Σ (r - R)
    tails: Float[Array, "horizons messages actions *learners"]  # Σ of the rest of the return, for each horizon.
    fresh: PerPair  # What the block leaves of its own visits in B, the longest horizon's trace.
    first: PerLearner  # For that horizon, the first step's return less its V, as earlier steps see it.
    kept: PerLearner  # The share of the earlier B that lasts through the block.
    passed: PerLearner  # Σ of the rewards as they are passed on.
    ticks: PerLearner  # What the value is counted by: steps, or ends of episodes.
    above: PerLearner  # The share of steps that pay more than R.


def block_sums(rule: Rule, block: Transition, episodic: bool, summed: tuple[Array, Array] | None = None) -> BlockSums:
    """With r less R and w its weight, each horizon has tail_t = (1 - γ) V(m_{t+1}) + γ (w_{t+1} r_{t+1} + tail_{t+1}).

    The last step's tail is V(m'). Where an episode ends the tail is 0. Only the longest horizon has a trace, through
    which returns go on into later blocks, so the others are as if a little shorter. `summed` is the outcome of the
    pass, if a kernel has made it already.
    """
    shape, longest = rule.passes.shape, rule.discounts[-1]
    pair, reward = block.message * shape[1] + block.action, block.reward - rule.centre
    passed, value = reward * pick(rule.passes.reshape(-1, *shape[2:]), pair), pick(rule.baseline, block.next_message)
    # A row has the tails, then the step's share of the trace, its reward and a 1.
    is_tail, is_trace, is_reward, is_count = np.eye(4, dtype=np.float32)[:, [0] * HORIZONS + [1, 2, 3]]
    decay = jnp.stack([*rule.discounts, longest, 0 * longest, 0 * longest], axis=-1)
    of_value, of_reward = is_tail * (1 - decay), is_tail * decay

    def back(later: Array, step: tuple) -> Array:
        """As a plain sum of products, which XLA makes one short loop. Other forms took up to three times as long."""
        own, onward, ahead, goes_on = (part[..., None] for part in step)
        return decay * goes_on * later + is_count + is_reward * own + of_value * ahead + of_reward * onward

    last = is_tail * value[-1][..., None] + is_trace / longest[..., None]
    goes_on = 1 - jnp.float32(block.done) if episodic else jnp.ones_like(reward)
    steps = (reward, goes_on * of_next_step(passed), goes_on * value, goes_on)
    first, columns = summed or summed_backward(back, last, steps, pair, shape)
    return BlockSums(
        visits=columns[-1],
        rewards=columns[-2],
        tails=columns[:HORIZONS],
        fresh=columns[HORIZONS],
        first=passed[0] + first[..., HORIZONS - 1] - pick(rule.baseline, block.message[0]),
        kept=longest * first[..., HORIZONS],
        passed=passed.sum(axis=0),
        ticks=jnp.sum(block.done, axis=0, dtype=jnp.float32) if episodic else jnp.full_like(longest, len(reward)),
        above=jnp.mean(reward > 0, axis=0, dtype=jnp.float32),
    )


def pooled(new: BlockSums, trace: Array, longest: PerLearner) -> tuple[BlockSums, Array]:
    """The sums of each learner's copies added up, with what their traces earn; and the traces after the block.

    `trace` is B as [message, action, copy, *learners].
    """
    lanes, axis = trace.shape[2:], 2 - trace.ndim
    new = BlockSums(*(part.reshape(*part.shape[: part.ndim - longest.ndim], *lanes) for part in new))
    tails = jnp.concatenate([new.tails[:-1], new.tails[-1:] + longest * trace * new.first])
    summed = (sum_along(part, axis).squeeze(axis) for part in new._replace(tails=tails))
    added = BlockSums(*summed)
    return added._replace(above=added.above / lanes[0]), new.fresh + trace * new.kept
