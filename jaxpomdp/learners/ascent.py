"""One ascent of the default learner: the paper's estimator and projected step, made free of any scale.

Times are in units of 10⁵ steps. docs/method.md gives the reason for each departure from the paper.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxpomdp import simplex
from jaxpomdp.learners import horizons
from jaxpomdp.learners.horizons import Evidence
from jaxpomdp.learners.penalties import Pairs
from jaxpomdp.learners.returns import BlockSums
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, ratio_or_zero, sum_along
from jaxpomdp.numerics.xla import own_loop, power
from jaxpomdp.protocols import Flag

UNIT = 1e5
STEP_UNIT = 250  # `step_size` is how far the policy moves in so many steps, whatever the block.
AVERAGING = 2.5  # Averages cover about the last 1 / AVERAGING of an ascent,
LONGEST_AVERAGE = 1e4  # but no more blocks than this, past which float32 would drop their increments.
# No R is taken off an episode's returns, so they rise with the policy, and an action that has lately been taken more
# seems better for that alone. They are forgotten this many times as fast.
STALING = 5
CAUTION = 16.0  # In a row's scale, the variance of its advantages' noise counts this many times.
BOLDNESS = 2.0  # For a challenger it counts once, and its steps are this many times as long.
WARM_UP = 10  # Blocks. The noise is known only from several, so a first ascent's steps grow over this many.
POOLING = 0.5  # The share of a row's scale that comes from all rows.
LONGEST_DIRECTION = 40.0  # In units of that scale.
# A row that gets fewer of the steps takes longer ones, in proportion to the messages while they are few. With more,
# long early steps would fix a row on noise, so for each further one the step's schedule starts DELAY steps on.
FEW_MESSAGES, DELAY = 16, 5000
LEAST_FLOOR = 3e-4  # The reported policy keeps this share of all actions, so that it cannot stick for ever.


class Terms(NamedTuple):
    """What an ascent is told for one block."""

    block: int  # Steps, of all copies together.
    episodic: bool
    offered: Any
    hopeless: Pairs
    floor: PerLearner  # The share of uniform actions.
    step_size: PerLearner
    window: PerLearner
    horizon: PerLearner
    on_trial: Flag


class Ascent(NamedTuple):
    policy: PerPair  # The one that acts.
    passes: PerPair  # π without its floor, over π. Weighed by that, the cost of exploring enters no earlier return.
    # These three forget the past, at a rate that falls. Rewards enter less `centre`, so there is no D.
    returns: PerPair  # S
    visits: PerPair  # K
    noise: PerMessage  # The variance of S.
    centre: PerLearner  # R. It is 0 under an episodic objective.
    baseline: PerMessage  # V(m), smoothed.
    spread: PerMessage  # The mean square of the row's advantages.
    evidence: Evidence
    age: Int[Array, "*learners"]  # In blocks.
    head_start: PerLearner  # Blocks that count for its schedules, though it has no data from them.
    # Averages over the later part of the ascent.
    average: PerPair  # Of the policy, without its floor.
    floored: PerPair  # Of whether the action is at its floor.

    def time(self, block: int) -> PerLearner:
        """At the end of the next block."""
        return (self.age + self.head_start + 1) * (block / UNIT)

    @property
    def share(self) -> PerMessage:
        """P(m)"""
        seen = sum_along(self.visits, 1)[:, 0]
        return ratio_or_zero(seen, sum_along(seen, 0))


def span(blocks: Array) -> PerLearner:
    """How many of so many blocks an average is worth."""
    return jnp.clip(blocks.astype(jnp.float32) / AVERAGING, 1, LONGEST_AVERAGE)


def start(policy: PerPair, centre: PerLearner) -> Ascent:
    table, rows, zero = jnp.zeros_like(policy), jnp.zeros_like(policy[:, 0]), jnp.zeros_like(centre)
    evidence = horizons.no_evidence(policy)
    return Ascent(
        policy, table + 1, table, table, rows, centre, rows, rows, evidence, zero.astype(jnp.int32), zero, policy, table
    )


def improve(ascent: Ascent, new: BlockSums, terms: Terms) -> Ascent:
    """Take in a block's sums, and take one projected step."""
    time = ascent.time(terms.block)
    forgetting = jnp.minimum(terms.block * (STALING if terms.episodic else 1) / (terms.window * jnp.sqrt(time)), 1)
    ascent = ascent._replace(age=ascent.age + 1, passes=jnp.where(terms.hopeless, 0, ascent.passes))
    ascent, advantage = _estimate(ascent, new, forgetting, terms)
    ascent, scale = _rescale(ascent, advantage, forgetting, terms)
    evidence = horizons.weighed(ascent.evidence, new, scale, 1 / span(ascent.age), time, terms.horizon, terms.on_trial)
    ascent = _step(ascent._replace(evidence=evidence), advantage, scale, time, terms)
    kept = jnp.exp(-forgetting)
    return ascent._replace(returns=kept * ascent.returns, visits=kept * ascent.visits, noise=kept**2 * ascent.noise)


def _row_mean(sums: PerPair, visits: PerPair, passes: PerPair) -> PerPair:
    """Per visit, under the policy without its floor."""
    return ratio_or_zero(sum_along(passes * sums, 1), sum_along(passes * visits, 1))


def _estimate(ascent: Ascent, new: BlockSums, forgetting: PerLearner, terms: Terms) -> tuple[Ascent, PerPair]:
    """Q = S / K, V = Σ w S / Σ w K with w = `passes`, and the advantage Q - V. R and the baseline follow them."""
    added, passes = own_loop(lambda: horizons.blended(new, ascent.evidence)), ascent.passes
    ascent = ascent._replace(returns=ascent.returns + added, visits=ascent.visits + new.visits)
    value, counted = _row_mean(ascent.returns, ascent.visits, passes), sum_along(passes * ascent.visits, 1)
    advantage = (ascent.returns - ascent.visits * value) / (ascent.visits + 1)  # The 1 lets a lone old return fade.

    # What a whole row gains or loses in a block is no noise in its advantages.
    residual = added - new.visits * ratio_or_zero(ascent.returns, ascent.visits)
    residual -= new.visits * _row_mean(residual, new.visits, passes)
    noise = ascent.noise + sum_along(ratio_or_zero(jnp.minimum(passes, 1) * residual**2, ascent.policy), 1)[:, 0]
    baseline = ascent.baseline + (forgetting * counted / (counted + 1) * (value - ascent.baseline[:, None]))[:, 0]
    if not terms.episodic:  # V is then relative, with a mean of 0.
        centre = ascent.centre + jnp.maximum(forgetting, 1 / ascent.age.astype(jnp.float32)) * new.passed / terms.block
        ascent, baseline = ascent._replace(centre=centre), baseline - sum_along(ascent.share * baseline, 0)
    return ascent._replace(noise=noise, baseline=baseline), advantage


def _rescale(ascent: Ascent, advantage: PerPair, forgetting: PerLearner, terms: Terms) -> tuple[Ascent, PerPair]:
    """scale² = mean Σ π (Q - V)² + CAUTION variance, pooled with the other rows'.

    A clear advantage then gives a step of about the full length, and one that is all noise a much shorter one.
    """
    square = sum_along(jnp.where(terms.hopeless, 0, ascent.policy * advantage**2), 1)[:, 0]
    rate = jnp.maximum(forgetting / 2, 1 / ascent.age.astype(jnp.float32))
    ascent = ascent._replace(spread=ascent.spread + rate * (square - ascent.spread))
    own = (
        ascent.spread
        + jnp.where(terms.on_trial, 1, CAUTION) * ascent.noise / (sum_along(ascent.visits, 1)[:, 0] + 1) ** 2
    )
    return ascent, jnp.sqrt((1 - POOLING) * own + POOLING * sum_along(ascent.share * own, 0))[:, None]


def _step(ascent: Ascent, advantage: PerPair, scale: PerPair, time: PerLearner, terms: Terms) -> Ascent:
    """π ← projection of π + ε √(A π) (Q - V) / scale, above a floor [12].

    A rare action's estimate is noisy, so it moves less. Projecting in the same metric keeps the fixed points.
    """
    policy, messages = ascent.policy, len(ascent.policy)
    direction = jnp.where(advantage == 0, 0, jnp.clip(advantage / scale, -LONGEST_DIRECTION, LONGEST_DIRECTION))
    direction = jnp.where(terms.hopeless & (advantage <= 0), -LONGEST_DIRECTION, direction)
    rarity = min(messages, FEW_MESSAGES) / 4 * power(messages * ascent.share[:, None] + 0.1, -1 / 3)
    step_size = terms.step_size * jnp.where(terms.on_trial, BOLDNESS, jnp.minimum(ascent.age / jnp.float32(WARM_UP), 1))
    delayed = time + max(messages - FEW_MESSAGES, 0) * DELAY / UNIT
    length = own_loop(lambda: jnp.minimum(step_size * (terms.block / STEP_UNIT) * rarity / jnp.sqrt(delayed), 0.5))

    actions = policy.shape[1] if terms.offered is True else terms.offered.sum(axis=1, keepdims=True).astype("float32")
    weights, floor = jnp.sqrt(actions * policy), terms.floor / actions
    points = own_loop(lambda: policy + length * weights * direction)
    projected = own_loop(lambda: simplex.project_offered(points, floor, 1, weights, terms.offered))
    policy = own_loop(lambda: _normalised(projected))
    bare, rate = own_loop(lambda: _normalised(jnp.maximum(policy - 1.001 * floor, 0))), 1 / span(ascent.age)
    return ascent._replace(
        policy=policy,
        passes=ratio_or_zero(bare, policy),
        average=ascent.average + rate * (bare - ascent.average),
        floored=ascent.floored + rate * ((bare == 0) - ascent.floored),
    )


def reported(ascent: Ascent, block: int, offered: Any, hopeless: Pairs) -> PerPair:
    """The averaged policy, without the actions that only noise has lifted off their floor.

    Such an action falls back there again and again. One that the best policy mixes in hardly ever does.
    """
    kept = _normalised(ascent.average * (1.001 - ascent.floored * jnp.sqrt(ascent.floored)) ** 4)
    floor = LEAST_FLOOR / jnp.sqrt(ascent.time(block)) / kept.shape[1]
    return _normalised(
        jnp.where(offered & ~(hopeless & (kept < jnp.minimum(0.5, kept.max(axis=1, keepdims=True)))), kept + floor, 0)
    )


def _normalised(rows: PerPair) -> PerPair:
    return rows / sum_along(rows, 1)
