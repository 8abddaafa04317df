"""Trials of other ascents, since one ascent finds only a local maximum.

A challenger starts far from the champion and climbs more boldly, since it has little time and nothing to lose.
At each review it is crowned, dropped, or given twice as long.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp import simplex
from jaxpomdp.learners.ascent import UNIT, Ascent, span
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerPair, one_hot, ratio_or_zero, sum_along, table_sum
from jaxpomdp.protocols import Flag

TRIAL = 700  # A trial's first length in steps, at time 1. It is at least four blocks.
LONGEST_TRIAL = 0.1  # As a share of all steps so far.
PATIENCE = 3e5  # Steps before trials that fail begin to lose their share.
PAYMENTS, LONGEST_WAIT = 4000, 8e5  # Trials wait for so many rewards above R, but no longer than so many steps.
WIN, HOPE = 2.0, 5.0  # Standard errors: the lead that wins, and the lag that ends a climbing challenger's trial.
FEW_BLOCKS = 6.0  # A lead measured over n blocks needs FEW_BLOCKS / n more, since its standard error is uncertain too.
DISTINCT = 0.15  # A challenger nearer than this to the champion, in total variation, is climbing the same hill.
INHERITED = 0.5  # A challenger keeps up to this share of the champion's rows.
SOFTENING = 0.04  # The share of the uniform policy in a challenger.
GRAPHS = 0.7  # With memory: the share of challengers that are sparse graphs.
KEEPING = 0.9  # In such a graph, the chance that a common message leaves the memory as it is.
SEARCHING = 0.9  # The share of steps for trials while the champion has never been paid anything.


class Record(NamedTuple):
    """What an ascent has earned in a block, on average over its later part."""

    blocks: PerLearner
    reward: PerLearner
    ticks: PerLearner  # Steps, or ends of episodes. The value is reward / ticks.
    variance: PerLearner  # Of reward - value · ticks.

    def plus(self, reward: PerLearner, ticks: PerLearner) -> "Record":
        rate = 1 / span(self.blocks + 1)
        surprise = reward - jnp.where(self.ticks > 0, ratio_or_zero(self.reward, self.ticks) * ticks, self.reward)
        variance = (1 - rate) * (self.variance + rate * surprise**2)
        return Record(
            self.blocks + 1,
            self.reward + rate * (reward - self.reward),
            self.ticks + rate * (ticks - self.ticks),
            variance,
        )

    @property
    def is_barren(self) -> Flag:
        return (self.reward == 0) & (self.variance == 0)


def no_record(zero: PerLearner) -> Record:
    return Record(zero, zero, zero, zero)


def judged(challenger: Record, champion: Record) -> tuple[Flag, Flag]:
    """Whether the challenger wins, and whether it still might. Its lead is the difference of the two values."""
    spans = span(challenger.blocks), span(champion.blocks)
    # One that has ended no episode counts as if it were just about to.
    ticks = [
        jnp.maximum(record.ticks, 1 / blocks) for record, blocks in zip((challenger, champion), spans, strict=True)
    ]
    lead = challenger.reward / ticks[0] - champion.reward / ticks[1]
    own, other = challenger.variance / ticks[0] ** 2, champion.variance / ticks[1] ** 2
    error, finishes = jnp.sqrt(jnp.maximum(own, other) / spans[0] + other / spans[1]), challenger.ticks * spans[0] >= 3
    wins = finishes & (lead > (WIN + FEW_BLOCKS / spans[0]) * error)
    return wins | (champion.is_barren & (challenger.reward > 0)), finishes & (lead > -HOPE * error)


def is_distinct(challenger: Ascent, champion: Ascent) -> Flag:
    distances = sum_along(jnp.abs(challenger.average - champion.average), 1)[:, 0] / 2
    return sum_along(champion.share * distances, 0)[0] > DISTINCT


def share(most: PerLearner, blocks: PerLearner, won: PerLearner, block: int, memory: int) -> PerLearner:
    """Of the steps, for trials. It falls as √(t_won / t) while they keep failing, so what they cost vanishes.

    Only a trial can find a use for memory, so there are that many times as many with it.
    """
    return most * jnp.minimum(memory * jnp.sqrt(jnp.maximum(won, PATIENCE / block) / blocks), 1)


def may_begin(champion: Ascent, steps: PerLearner) -> Flag:
    """Where rewards are rare, a trial tells little, and the first ascent needs all the steps."""
    return (steps * champion.evidence.above >= PAYMENTS) | (steps >= LONGEST_WAIT)


def first_length(blocks: PerLearner, block: int) -> PerLearner:
    return jnp.maximum(TRIAL / block * jnp.sqrt(jnp.sqrt(blocks * (block / UNIT))), 4)


def challenger(champion: Ascent, uniform: PerPair, memory: int, key: tuple[Bits, Bits]) -> PerPair:
    """A random corner of the simplex in some rows, and the champion's policy in the others."""
    messages, actions, *learners = uniform.shape
    rows = jnp.arange(messages + 1, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners))  # Row 0 draws for the table.
    bits = streams.threefry(key, (rows, jnp.uint32(0)))
    corner, chance = _rows_at(simplex.draw(jnp.moveaxis(uniform, 1, 0), bits[0][1:]), actions), simplex.uniform(bits[1])
    policy = jnp.where((chance[1:] < INHERITED * chance[0])[:, None], champion.average, corner)
    if memory > 1:
        more = streams.threefry(key, (rows, jnp.uint32(1)))
        graph = _sparse_graph(champion, policy, memory, more)
        policy = jnp.where(simplex.uniform(bits[0][0]) < GRAPHS, graph, policy)
    return (1 - SOFTENING) * policy + SOFTENING * uniform


def _sparse_graph(champion: Ascent, drawn: PerPair, memory: int, bits: tuple[Bits, Bits]) -> PerPair:
    """Each row writes one memory state: a common message most often the one that it read, and a rare one any.

    A memory that is written at random tells nothing, so no gradient leads to reading it: the uniform policy is a
    saddle. The actions are the champion's for that message, whatever its memory, or else those `drawn`.
    """
    messages, _, *learners = drawn.shape
    weighed = (sum_along(champion.visits, 1) + 1e-3) * champion.average
    usual = weighed.reshape(messages // memory, memory, -1, memory, *learners).sum(axis=(1, 3))
    common = jnp.minimum(len(usual) * sum_along(usual, 1)[:, 0] / table_sum(usual), 1)
    usual, chance = jnp.repeat(usual / sum_along(usual, 1), memory, axis=0), simplex.uniform(bits[0])
    acts = jnp.where(chance[0] < 0.5, usual, drawn.reshape(messages, -1, memory, *learners).sum(axis=2))
    read = jnp.arange(messages, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners)) % memory
    written = jnp.where(jnp.repeat(chance[1::memory] < KEEPING * common, memory, axis=0), read, bits[1][1:] % memory)
    return (acts[:, :, None] * _rows_at(written, memory)[:, None]).reshape(drawn.shape)


def _rows_at(choice: Array, size: int) -> Array:
    return jnp.moveaxis(one_hot(choice, size), 0, 1)
