"""The rows that Gymnasium's vector environments leave in a log.

After a step that ends an episode, the next call of `step` only resets. Its row has the terminal observation, an action
that was ignored, and a reward of 0.
"""

import numpy as np

from jaxpomdp.logs.cells import BadCell
from jaxpomdp.logs.log import Flags, Whole
from jaxpomdp.logs.order import Columns, Order, last_of_each

LEAST_EPISODES = 5
PLAIN, DOUBTFUL = np.log(30), np.log(0.6)  # Logarithms of likelihood ratios for resets.


def without_resets(columns: Columns, order: Order, done: Flags, following: Whole | None, stated: bool | None) -> Order:
    """`done` and `following` are in the file's order."""
    rows = order.rows
    opens = np.roll(last_of_each(np.zeros(len(rows)) if columns.user is None else columns.user[rows]), 1)
    after_end = np.roll(done[rows], 1) & ~opens & ~np.roll(order.gap, 1)
    if not (_are_resets(columns, rows, opens, after_end, done, following) if stated is None else stated):
        return order
    closes, gap = (flags | np.roll(flags & after_end, -1) for flags in (order.closes, order.gap))
    return order._replace(rows=rows[~after_end], closes=closes[~after_end], gap=gap[~after_end])


def _are_resets(
    columns: Columns, rows: Whole, opens: Flags, after_end: Flags, done: Flags, following: Whole | None
) -> bool:
    """A stream's first row is a real first step. So it tells whether episodes begin one row after an end, or two."""
    suspects, messages = np.flatnonzero(after_end[:-1]), columns.message.codes
    if len(suspects) < LEAST_EPISODES or columns.reward[rows[suspects]].any() or done[rows[suspects]].any():
        return False
    if following is not None and (following[rows[suspects - 1]] != messages[rows[suspects]]).any():
        return False
    one, two = (
        np.bincount(messages[rows[suspects + lag]], minlength=len(columns.message.names)) + 0.5 for lag in (0, 1)
    )
    evidence = np.log(two / one)[messages[rows[opens]]].sum()
    if following is not None and evidence > PLAIN:
        return True
    only_they_pay_nothing = np.count_nonzero(columns.reward == 0) == after_end.sum()
    if evidence > PLAIN or (evidence > DOUBTFUL and (following is not None or only_they_pay_nothing)):
        raise BadCell(
            rows[suspects[0]],
            "every row after one that is done pays 0, as this one does, and may be only the reset that Gymnasium's "
            "vector environments make. Drop those rows with --reset-rows, or keep them with --no-reset-rows.",
        )
    return False
