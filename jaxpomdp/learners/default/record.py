"""What an ascent has earned, and whether one has earned more than another."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics.indexing import PerLearner, ratio_or_zero


class Earnings(NamedTuple):
    """Its value is reward / ticks."""

    reward: PerLearner
    ticks: PerLearner  # Steps, or ends of episodes.
    squares: PerLearner  # Of each block's reward, less what the value so far would have paid.


def empty(zero: PerLearner) -> Recent:
    return Recent.empty(Earnings(zero, zero, zero))


def noted(record: Recent, reward: PerLearner, ticks: PerLearner, clock: Clock) -> Recent:
    """With one more block."""
    so_far = record.plus(Earnings(reward, ticks, 0 * reward), clock.turned).total
    surprise = reward - ratio_or_zero(so_far.reward, so_far.ticks) * ticks
    return record.plus(Earnings(reward, ticks, surprise**2), clock.turned)


def is_barren(earnings: Earnings) -> PerLearner:
    """Whether it has been paid nothing at all."""
    return (earnings.reward == 0) & (earnings.squares == 0)


def lead(challenger: Earnings, champion: Earnings) -> tuple[PerLearner, PerLearner]:
    """The difference of their values, and its standard error.

    One that has ended no episode counts as if it were just about to. A challenger has few blocks, which may agree by
    chance, so its rewards count as no less noisy than the champion's.
    """
    ticks, other_ticks = jnp.maximum(challenger.ticks, 1), jnp.maximum(champion.ticks, 1)
    noise, other_noise = challenger.squares / ticks, champion.squares / other_ticks
    variance = jnp.maximum(noise, other_noise) / ticks + other_noise / other_ticks
    return challenger.reward / ticks - champion.reward / other_ticks, jnp.sqrt(variance)
