"""Choosing the estimator's discount γ = 1 - 1/H from the log, for the average reward.

Once the horizon H is past the chain's memory, the bias falls as 1/H and the error grows as √H. A bias is visible
only while it is larger than the error, but an interval needs it well below. So H doubles until the values stop moving,
and then some more. Where rewards are rare, nothing moves visibly at any horizon, so H starts at the memory that the
messages show. docs/logs.md names the models on which the constants were set.
"""

import numpy as np

from jaxpomdp.logs.log import Linked, Log, positions
from jaxpomdp.logs.returns import values
from jaxpomdp.logs.sample import SIDE_SHARE, away_from_cuts
from jaxpomdp.numerics.jackknife import LEAST_VISITS, STRETCHES, Advantages
from jaxpomdp.objectives import AVERAGE

# How far doubling H moves the Qs, in standard errors and as a root mean square. Noise alone gives about 0.4.
SETTLED = 1.0
MOVES_AGAIN = 1.6  # A slower cause, seen after a quiet spell. It is higher because every doubling is a chance to err.
FURTHER_DOUBLINGS = 3  # They shrink the bias 8^1.5 = 23 times against the error.
FORGOTTEN = 0.2  # A correlation.
WATCHED_MESSAGES = 32  # The commonest. Rare ones would only dilute the mean square, and cost time.


def chosen_horizon(log: Log) -> float:
    rows = len(log.rewards)
    longest = max(2, rows // STRETCHES)  # The jackknife needs stretches that outlast a return.
    watched, sample = _commonest(log), away_from_cuts(log.messages.links, 0)
    rounding = 1e-12 * np.abs(log.rewards).max() + 1e-300
    horizon = settled = _memory(watched.messages, longest)
    before = values(watched, sample, AVERAGE, 1 - 1 / horizon, centred=True)
    while 2 * horizon <= longest and (horizon == settled or horizon**2 < rows):
        after = values(watched, sample, AVERAGE, 1 - 1 / (2 * horizon), centred=True)
        known = np.isfinite(after.action_value_error)
        moves = (after.action_value - before.action_value)[known] / (after.action_value_error[known] + rounding)
        if (moves**2).sum() > len(moves) * (SETTLED if horizon == settled else MOVES_AGAIN) ** 2:
            settled = 2 * horizon
        horizon, before = 2 * horizon, after
    return min(settled * 2**FURTHER_DOUBLINGS, longest)


def long_run_values(log: Log, horizon: float) -> Advantages:
    """Their errors include what is left of the bias, as the change from half the horizon and half the margins."""
    found, rougher = (
        values(
            log,
            away_from_cuts(log.messages.links, part * horizon, part * SIDE_SHARE),
            AVERAGE,
            1 - 1 / (part * horizon),
            centred=True,
        )
        for part in (1, 0.5)
    )
    # Estimates and their errors alternate.
    widened = (
        (value, np.hypot(error, value - rough))
        for value, error, rough in zip(found[::2], found[1::2], rougher[::2], strict=True)
    )
    return Advantages(*(field for pair in widened for field in pair))


def _memory(messages: Linked, longest: int) -> int:
    """The lag, a power of 2, by which no function of the message is still correlated with its own past.

    What stays at every lag does not count: that is noise, a period, or a lasting difference between users.
    """
    size, ahead = len(messages.names), positions(~messages.links.joined)[1]
    lags = 2 ** np.arange(int(max(1, min(longest, np.quantile(ahead, 0.75)))).bit_length())
    correlations = []
    for lag in lags:
        pairs = (messages.codes[:-lag] * size + messages.codes[lag:])[ahead[:-lag] >= lag]
        joint = np.bincount(pairs, minlength=size**2).reshape(size, size)
        joint = joint + joint.T
        # The 2 × LEAST_VISITS keep a message that came once, for a few steps, from passing for a perfect correlation.
        scale = np.sqrt(joint.sum(axis=0) + 2 * LEAST_VISITS)
        centred = joint - np.outer(joint.sum(axis=0), joint.sum(axis=0)) / max(joint.sum(), 1)
        correlations.append(np.abs(np.linalg.eigvalsh(centred / np.outer(scale, scale))).max())
    return int(lags[np.argmax(np.array(correlations) < min(correlations) + FORGOTTEN)])


def _commonest(log: Log) -> Log:
    """The log with all its rarer messages taken for one."""
    messages = log.messages
    rank = np.argsort(np.argsort(-np.bincount(messages.codes, minlength=len(messages.names)), kind="stable"))
    codes = np.minimum(rank, WATCHED_MESSAGES)[messages.codes]
    return log._replace(messages=Linked(codes, messages.names[: WATCHED_MESSAGES + 1], messages.links))
