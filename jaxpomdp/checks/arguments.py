"""Numbers, names and policies as users pass them."""

import difflib
import numbers
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

# How far a distribution's sum may miss 1. The excess over 0.001 lets 0.333 three times through in floating point.
SUM_TOLERANCE = 1e-3 + 1e-9


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int. A float such as 1e6 counts if it is whole."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    number = int(value)  # type: ignore[call-overload]
    if most is not None and number > most:
        raise ValueError(f"{name} is {number:,}, which is over the limit of {most:,}.")
    return number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the nearest known word, or else lists some."""
    by_case = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word.casefold(), by_case, n=1):
        return f"Did you mean {by_case[close[0]]!r}?"
    names = list(by_case.values())
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."


def checked_policy(
    policy: ArrayLike, num_messages: int, num_actions: int, offered: np.ndarray | None = None
) -> Float[np.ndarray, "*policies messages actions"]:
    """Return the policies in float64 with rows renormalised, or say which row is no distribution."""
    wanted = f"{num_messages} rows (one per message) of {num_actions} probabilities (one per action)"
    try:
        table = np.asarray(policy, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"The policy is not a table of numbers. It needs {wanted}.") from None
    if table.shape[-2:] != (num_messages, num_actions):
        raise ValueError(f"The policy has shape {table.shape}, but it needs {wanted}.")
    sums = table.sum(axis=-1)
    good = (np.abs(sums - 1) <= SUM_TOLERANCE) & (table >= 0).all(axis=-1)
    if not good.all():
        *which, row = (int(index) for index in np.argwhere(~good)[0])
        entries = table[(*which, row)]
        fault = f"has the entry {entries.min():g}" if entries.min() < 0 else f"sums to {entries.sum():g}"
        raise ValueError(
            f"Row {row} of {f'policy {which}' if which else 'the policy'} {fault}. "
            "Each row must be a distribution: no negative entry, and a sum of 1."
        )
    if offered is not None and (unoffered := np.argwhere(table * ~offered)).size:
        *_, row, action = unoffered[0]
        raise ValueError(f"Row {row} of the policy gives weight to action {action}, which its message does not offer.")
    return table / sums[..., None]


def checked_offers(
    offered: ArrayLike | None, messages: Sequence, num_actions: int
) -> Bool[np.ndarray, "messages actions"] | None:
    """Which actions each message offers, or None if that is all of them."""
    if offered is None:
        return None
    table = np.array(offered)
    if table.shape != (len(messages), num_actions) or not np.isin(table, (0, 1)).all():
        raise ValueError(
            f"offered must be true or false for each of {len(messages)} messages and {num_actions} actions."
        )
    if not table.any(axis=1).all():
        raise ValueError(f"The message {messages[int(table.any(axis=1).argmin())]!r} offers no action.")
    return None if table.all() else table.astype(bool)
