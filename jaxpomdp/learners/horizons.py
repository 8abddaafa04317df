"""Choosing the horizon from the data.

The returns are kept for a ladder of horizons. Going from one to the next adds an increment to the gradient: what the
shorter one misses, and noise. Each increment is trusted as far as its mean over the ascent stands out from that noise.
So the discount rises to 1 as fast as the evidence allows, which is the faster schedule that the paper hints at.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp.learners.returns import HORIZONS, BlockSums, PerHorizon
from jaxpomdp.numerics.indexing import PerLearner, PerPair, ratio_or_zero, sum_along, table_sum
from jaxpomdp.numerics.xla import own_loop, power

LONGEST = 100.0  # The top of the ladder, until 10⁶ steps. It then grows as the paper's horizon does, as t^(1/4).
DOUBT = 1.4  # An increment that is all noise has a mean whose square is about its variance. This gives that no trust.
FIRST = 20.0  # With no evidence yet, a long horizon is the safer error: a short one can lead into a corner.
FIRST_ON_TRIAL = 6.0  # A challenger takes that risk, to climb faster.
LONGEST_UNPROVEN = 36.0  # The wait for a reward above R is trusted as a horizon without evidence, up to this.
PerIncrement = Float[Array, "increments *learners"]


class Evidence(NamedTuple):
    mean: Float[Array, "increments messages actions *learners"]
    variance: PerIncrement  # Of that mean, summed over the table.
    trust: PerIncrement  # From 0 to 1.
    above: PerLearner  # The share of steps that pay more than R.


def no_evidence(table: PerPair) -> Evidence:
    zeros = jnp.zeros((HORIZONS - 1, *table.shape), jnp.float32)
    return Evidence(zeros, zeros[:, 0, 0], zeros[:, 0, 0], zeros[0, 0, 0])


def ladder(time: PerLearner, fixed: PerLearner) -> PerHorizon:
    """Horizons 1 / (1 - γ) in equal ratios from 1 to the longest, which is no less than a `fixed` one."""
    longest = jnp.maximum(LONGEST * jnp.sqrt(jnp.sqrt(jnp.maximum(time / 10, 1))), fixed * jnp.sqrt(jnp.sqrt(time)))
    ratio = own_loop(lambda: power(longest, 1 / (HORIZONS - 1)))
    return jnp.stack([ratio**rung for rung in range(HORIZONS)])


def blended(new: BlockSums, evidence: Evidence) -> PerPair:
    """S: the shortest horizon's returns, and each increment times its trust."""
    increments = (trust * (new.tails[k + 1] - new.tails[k]) for k, trust in enumerate(evidence.trust))
    return sum(increments, new.rewards + new.tails[0])


def effective(evidence: Evidence, horizons: PerHorizon) -> PerLearner:
    """The horizon that the blend amounts to: the sum of its weights on a steady reward."""
    return 1 + (evidence.trust * (horizons[1:] - horizons[:-1])).sum(axis=0)


def weighed(
    old: Evidence, new: BlockSums, scale: Array, rate: PerLearner, time: PerLearner, fixed: PerLearner, on_trial: Array
) -> Evidence:
    """Take in a block, in units of each row's `scale`. The trust is max(0, 1 - DOUBT Σ variance / Σ mean²).

    It is at least that of any longer horizon. Some horizon is trusted without evidence: FIRST at the start, and later
    the wait for a reward above R, since evidence comes slowly where those are rare. A `fixed` horizon, if it is above
    0, sets the trusts instead.
    """
    added = new.tails[1:] - new.tails[:-1]
    usual = own_loop(lambda: ratio_or_zero(sum_along(added, 2), sum_along(new.visits, 1)))
    unit = own_loop(lambda: ratio_or_zero(jnp.ones_like(scale), scale))
    surprise = own_loop(lambda: jnp.clip((added - new.visits * usual) * unit, -1e9, 1e9) - old.mean)
    mean = old.mean + rate * surprise
    variance = (1 - rate) ** 2 * old.variance + rate**2 * table_sum(surprise**2, 1)
    square = table_sum(mean**2, 1)
    earned = jnp.where(fixed > 0, 0, ratio_or_zero(square - DOUBT * variance, square))

    above = old.above + rate * (new.above - old.above)
    unproven = jnp.maximum(
        jnp.where(on_trial, FIRST_ON_TRIAL, FIRST) / jnp.sqrt(1 + time / 2),
        1 / jnp.maximum(above, 1 / LONGEST_UNPROVEN),
    )
    least = jnp.where(fixed > 0, fixed * jnp.sqrt(jnp.sqrt(time)), unproven)
    rungs = jnp.log(least) / jnp.log(ladder(time, fixed)[1])
    trusts = [jnp.clip(jnp.maximum(own, rungs - k), 0, 1) for k, own in enumerate(earned)]
    for k in reversed(range(len(trusts) - 1)):
        trusts[k] = jnp.maximum(trusts[k], trusts[k + 1])
    return Evidence(mean, variance, jnp.stack(trusts), above)
