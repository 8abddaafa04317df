"""A log from columns in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxpomdp.logs.cells import BadCell, Names
from jaxpomdp.logs.linking import linked
from jaxpomdp.logs.log import Coded, Linked, Log
from jaxpomdp.logs.order import Columns
from jaxpomdp.logs.times import Times


def log_of(
    messages: ArrayLike | Coded,
    actions: ArrayLike | Coded,
    rewards: ArrayLike,
    further: Mapping[str, ArrayLike],
    reset_rows: bool | None,
) -> Log:
    """`further` has the other columns by role."""
    seen, taken, paid = _coded("messages", messages), _coded("actions", actions), np.asarray(rewards, np.float64)
    if paid.ndim != 1 or not len(seen.codes) == len(taken.codes) == len(paid) > 0:
        lengths = f"{len(seen.codes)}, {len(taken.codes)} and {paid.size}"
        raise ValueError(f"Messages, actions and rewards need one length, above 0, but have {lengths}.")
    if not np.isfinite(paid).all():
        raise ValueError(f"The reward at index {np.argmin(np.isfinite(paid))} is not a finite number.")
    if isinstance(seen, Linked):
        if further:
            raise ValueError(f"read_log has put these rows in order. Name the {min(further)} column in its `columns`.")
        return Log(seen, taken, paid)
    try:
        columns = {
            role.replace("-", "_"): _column(role, np.asarray(values), len(paid)) for role, values in further.items()
        }
        return linked(Columns(seen, taken, paid, **columns), "The log", reset_rows)
    except BadCell as error:
        raise ValueError(f"At index {error.row}, {error}") from None


def _missing(values: np.ndarray) -> np.ndarray:
    return pd.isna(values)


def _coded(what: str, column: ArrayLike | Coded) -> Coded:
    if isinstance(column, Coded):
        return column
    values = np.asarray(column)
    if values.ndim != 1:
        raise ValueError(f"The {what} must be one column, not an array of shape {values.shape}.")
    if (missing := np.flatnonzero(_missing(values))).size:
        raise ValueError(f"The {what} have no value at index {missing[0]}.")
    values = values.astype(str) if values.dtype == object else values
    names = np.unique(values)
    return Coded(np.searchsorted(names, values), tuple(map(str, names)))


def _column(role: str, values: np.ndarray, rows: int) -> Any:
    if values.shape != (rows,):
        raise ValueError(f"The {role} column needs one value for each of {rows:,} rows, but has shape {values.shape}.")
    if role == "next-message":  # An episode's last step may have none.
        known = ~_missing(values)
        present = _coded(role, values[known])
        codes = np.full(rows, len(present.names))
        codes[known] = present.codes
        return Coded(codes, (*present.names, ""))
    if role in ("user", "episode"):
        return _coded(f"{role}s", values).codes
    if (missing := _missing(values)).any():
        raise BadCell(missing.argmax(), f"the {role} column has no value. Fill it in.")
    reader = Names(role) if role == "done" else Times(role)
    reader.extend(pd.Series(values))
    return reader.flags() if isinstance(reader, Names) else reader.finished()
