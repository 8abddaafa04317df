"""What the default takes from the estimator's backward pass, which is all the work that it does for each step."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpomdp import estimators
from jaxpomdp.numerics.indexing import PerLearner, PerMessage, PerPair, count_of, pick, sum_along, table_sum
from jaxpomdp.protocols import Transition

HORIZONS = 5  # With the three other sums, a step's row is one vector of eight numbers.
PerHorizon = Float[Array, "horizons *learners"]
Trace = Float[Array, "messages actions copies *learners"]  # The paper's β, for the longest horizon.


class Rule(NamedTuple):
    """How a block's steps become returns.

    Attributes:
        discounts: [5, *learners], rising: γ for each of five horizons. Repeat one if you need fewer.
        centre: [*learners]: R, which is taken off every reward.
        self_centred: [*learners]: 1 where R is not known yet, so that the block's own mean reward is taken off. Else 0.
        baseline: [message, *learners]: V, which stands in for the tail that γ cuts off.
        weights: [message, action, *learners]: that of a step's reward in the returns of the steps before it.
    """

    discounts: PerHorizon
    centre: PerLearner
    self_centred: PerLearner
    baseline: PerMessage
    weights: PerPair


class BlockSums(NamedTuple):
    """The sums of a block under a `Rule`. With copies there is a lane for each, and `added_up` sums over those.

    Attributes:
        visits: [message, action, *lanes].
        rewards: likewise, Σ (r - R) of each pair's own steps.
        tails: [5, message, action, *lanes]: Σ of the rest of those steps' returns, for each horizon.
        fresh: [message, action, *lanes]: what the block's own visits leave in the trace of the longest horizon.
        first: [*lanes], as are the rest: for that horizon, the first step's return less its V, as earlier steps see it.
        kept: the share of the earlier trace that lasts through the block.
        passed: Σ w (r - R), with the rule's weights w.
        steps: the block's length.
        ticks: what the value is counted by: steps, or ends of episodes.
    """

    visits: PerPair
    rewards: PerPair
    tails: Float[Array, "horizons messages actions *learners"]
    fresh: PerPair
    first: PerLearner
    kept: PerLearner
    passed: PerLearner
    steps: PerLearner
    ticks: PerLearner


def _centre(rule: Rule, block: Transition) -> PerLearner:
    return jnp.where(rule.self_centred > 0, block.reward.sum(axis=0) / len(block.reward), rule.centre)


def walked_back(rule: Rule, block: Transition, episodic: bool) -> tuple[Array, Array]:
    """With r less R and w its weight, each horizon has tail_t = (1 - γ) V(m_{t+1}) + γ (w_{t+1} r_{t+1} + tail_{t+1}).

    So what exploring costs enters no earlier return. The last step's tail is V(m'). Where an episode ends the tail is
    0. Only the longest horizon has a trace, through which returns go on into later blocks, so the others are as if a
    little shorter. This gives the first step's row, and each pair's sum of rows.
    """
    how = {"centre": _centre(rule, block), "weights": rule.weights, "baseline": rule.baseline}
    return estimators.walked_back(block, rule.weights.shape, rule.discounts, episodic=episodic, **how)  # type: ignore[arg-type]


def block_sums(rule: Rule, block: Transition, walked: tuple[Array, Array], episodic: bool) -> BlockSums:
    """`walked` is what `walked_back` gives."""
    if len(rule.discounts) != HORIZONS:
        raise ValueError(f"A rule needs {HORIZONS} discounts, not {len(rule.discounts)}. Repeat one if you need fewer.")
    (first, columns), centre = walked, _centre(rule, block)
    steps, passed = jnp.full_like(centre, len(block.reward)), rule.weights * columns[-2]
    return BlockSums(
        visits=columns[-1],
        rewards=columns[-2],
        tails=columns[:HORIZONS] - passed,
        fresh=columns[HORIZONS],
        first=first[..., HORIZONS - 1] - pick(rule.baseline, block.message[0]),
        kept=first[..., HORIZONS],
        passed=table_sum(passed) + steps * (centre - rule.centre),
        steps=steps,
        ticks=count_of(block.done) if episodic else steps,
    )


def added_up(sums: BlockSums, copies: int, learners: tuple[int, ...]) -> BlockSums:
    """Sum over the copies of each learner.

    Args:
        sums: for each lane.
        copies: `outline.copies` of the learner.
        learners: the shape of the axes that its tables have after [message, action].

    Returns:
        The sums, whose arrays end in those axes.
    """
    if copies == 1:
        return sums
    axis = -1 - len(learners)
    return BlockSums(
        *(sum_along(part.reshape(*part.shape[:-1], copies, *learners), axis).squeeze(axis) for part in sums)
    )


def pooled(sums: BlockSums, trace: Trace, behaviour: PerPair, weights: PerPair) -> tuple[BlockSums, PerPair, Trace]:
    """The sums over each learner's copies; what this block pays to the visits in earlier ones; and the next trace.

    A visit enters the trace less its chance under the policy of that time. Then a reward that would have come
    whichever action was taken is credited to none of them, however the policy has changed since.
    """
    lanes = trace.shape[2:]
    fresh, first, kept = sums.fresh.reshape(trace.shape), sums.first.reshape(lanes), sums.kept.reshape(lanes)
    fresh -= behaviour[:, :, None] * sum_along(weights[:, :, None] * fresh, 1)
    return added_up(sums, lanes[0], lanes[1:]), sum_along(trace * first, 2)[:, :, 0], fresh + kept * trace
