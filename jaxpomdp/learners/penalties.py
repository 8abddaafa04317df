"""Telling the actions whose cost nothing could repay, such as those that a huge penalty forbids.

Their rewards would drown every other difference. So they enter no other step's return and set no scale, and the
reported policy leaves them out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpomdp.learners.returns import BlockSums
from jaxpomdp.numerics.indexing import PerLearner, PerPair, largest, ratio_or_zero, table_sum
from jaxpomdp.numerics.xla import own_loop

REPAYMENT = 250  # Steps of the highest reward, in place of the least that the best actions pay.
MEMORY = 2  # Visits. A fee that is paid once must not mark its action for long.
USUAL = 0.1  # Of the likeliest action's probability. One lucky reward of a rarer action sets no standard.
EXCUSES = 3  # Shocks from actions that had seemed harmless. Any more are part of the task.
Pairs = Bool[Array, "messages actions *learners"]


class Penalties(NamedTuple):
    reward: PerPair  # Each pair's own, over its last few visits. It is +∞ before the first.
    highest: PerLearner  # Of all single rewards.
    hopeless: Pairs
    shocks: PerLearner


def none_known(table: PerPair) -> Penalties:
    zero = jnp.zeros_like(table[0, 0])
    return Penalties(jnp.full_like(table, jnp.inf), zero - jnp.inf, jnp.zeros(table.shape, bool), zero)


def noted(
    old: Penalties, new: BlockSums, centre: PerLearner, highest: PerLearner, policy: PerPair, episodic: bool
) -> tuple[Penalties, Bool[Array, "*learners"]]:
    """Take in a block, and say whether it brought a shock: a cost of that size which has got into its returns."""
    mean, untried = centre + ratio_or_zero(new.rewards, new.visits), old.reward == jnp.inf
    recent = jnp.where(untried, mean, mean + (old.reward - mean) * (MEMORY / (MEMORY + new.visits)))
    reward, highest = own_loop(lambda: jnp.where(new.visits > 0, recent, old.reward)), jnp.maximum(old.highest, highest)
    # Of the rows in which every usual action has been tried, the one whose best pays least. An ended episode pays 0.
    least = -largest(-largest(jnp.where(policy >= USUAL * largest(policy, 1), reward, -jnp.inf), 1), 0)[0, 0]
    low, high = (jnp.minimum(least, 0), jnp.maximum(highest, 0)) if episodic else (least, highest)
    limit = own_loop(lambda: jnp.where(least < jnp.inf, low - REPAYMENT * jnp.abs(high - low), -jnp.inf))
    hopeless = reward < limit
    first, later = (table_sum(1 * (hopeless & ~old.hopeless & tried)) > 0 for tried in (untried, ~untried))
    # While all other rewards are equal every cost counts as hopeless, but there is nothing for it to drown.
    later &= (old.shocks < EXCUSES) & (high > low)
    return Penalties(reward, highest, hopeless, old.shocks + later), first | later


def usual_reward(penalties: Penalties) -> PerLearner:
    """The mean over the pairs that have been tried and are not hopeless."""
    counts = (penalties.reward != jnp.inf) & ~penalties.hopeless
    return ratio_or_zero(table_sum(jnp.where(counts, penalties.reward, 0)), table_sum(counts.astype(jnp.float32)))
