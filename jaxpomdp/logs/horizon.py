"""Choosing the estimator's discount γ = 1 - 1/H from the log, for the average reward.

Once the horizon H is past the chain's memory, the bias falls as 1/H and the error grows as √H. A bias is visible
only while it is larger than the error, but an interval needs it well below. So H doubles until the values stop moving,
and then some more. The constants were set on 4x3, cheese, tiger, two-state and one random model.
"""

import numpy as np

from jaxpomdp.logs.log import Linked, Log
from jaxpomdp.logs.returns import values
from jaxpomdp.logs.sample import SIDE_SHARE, away_from_cuts
from jaxpomdp.numerics.jackknife import STRETCHES, Advantages
from jaxpomdp.objectives import AVERAGE

# How far doubling H moves the Qs, in standard errors and as a root mean square. Noise alone gives about 0.4.
SETTLED = 1.0
MOVES_AGAIN = 1.6  # A slower cause, seen after a quiet spell. It is higher because every doubling is a chance to err.
FURTHER_DOUBLINGS = 3  # They shrink the bias 8^1.5 = 23 times against the error.
WATCHED_MESSAGES = 32  # The commonest. Rare ones would only dilute the mean square, and cost time.


def chosen_horizon(log: Log) -> float:
    rows = len(log.rewards)
    longest = max(2, rows // STRETCHES)  # The jackknife needs stretches that outlast a return.
    watched, sample = _commonest(log), away_from_cuts(log.messages.links, 0)
    rounding = 1e-12 * np.abs(log.rewards).max() + 1e-300
    horizon = settled = 1
    before = values(watched, sample, AVERAGE, 0.0, centred=True)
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


def _commonest(log: Log) -> Log:
    """The log with all its rarer messages taken for one."""
    messages = log.messages
    rank = np.argsort(np.argsort(-np.bincount(messages.codes, minlength=len(messages.names)), kind="stable"))
    codes = np.minimum(rank, WATCHED_MESSAGES)[messages.codes]
    return log._replace(messages=Linked(codes, messages.names[: WATCHED_MESSAGES + 1], messages.links))
