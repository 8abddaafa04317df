"""The paper's estimator and one step of its policy improvement, on one logged run."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxpomdp import schedules
from jaxpomdp.numerics.jackknife import STRETCHES, Advantages, advantages
from jaxpomdp.numerics.sums import Sums
from jaxpomdp.policy import Policy
from jaxpomdp.storage.files import PathLike
from jaxpomdp.storage.spreadsheet import write_csv

MAX_LOGGED_PAIRS = 10**6


@dataclasses.dataclass(frozen=True, eq=False)
class Coded:
    """A column of names, as indices into `names`."""

    codes: Int[np.ndarray, " rows"]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class LogEstimate:
    """Tables are [message, action], in the order of `messages` and `actions`."""

    messages: tuple[str, ...]
    actions: tuple[str, ...]
    discount: float
    visits: Int[np.ndarray, "messages actions"]
    values: Advantages  # The mean reward, V, Q and Q - V, each with its standard error.
    logged_policy: Policy
    improved_policy: Policy

    def table(self) -> dict[str, list]:
        """Columns with a row for each message and action."""
        values = self.values
        columns = {
            "message": np.array(self.messages, object)[:, None],
            "action": np.array(self.actions, object),
            "visits": self.visits,
            "V": values.message_value[:, None],
            "V_error": values.message_value_error[:, None],
            "Q": values.action_value,
            "Q_error": values.action_value_error,
            "advantage": values.advantage,
            "advantage_error": values.advantage_error,
            "logged": self.logged_policy.table,
            "improved": self.improved_policy.table,
        }
        return {name: np.broadcast_to(column, self.visits.shape).ravel().tolist() for name, column in columns.items()}

    def to_csv(self, path: PathLike) -> None:
        table = self.table()
        write_csv(path, list(table), zip(*table.values(), strict=True))


def estimate(
    messages: ArrayLike | Coded,
    actions: ArrayLike | Coded,
    rewards: ArrayLike,
    *,
    discount: float | None = None,
    step_size: float = 0.1,
) -> LogEstimate:
    """Estimate V, Q and Q - V from the consecutive steps of one run under one memoryless policy.

    Args:
        messages, actions: numbers or names. The tables cover those that occur, sorted.
        rewards: each follows the action in the same row.
        discount: the estimator's γ; by default 1 - rows^(-1/4).
        step_size: the weight ε of the greedy policy in the improved one. Only actions tried often enough to have
            a standard error can be greedy.
    """
    from scipy.signal import lfilter  # Slow to import.

    seen, taken, paid = _coded("messages", messages), _coded("actions", actions), np.asarray(rewards, np.float64)
    if paid.ndim != 1 or not len(seen.codes) == len(taken.codes) == len(paid) > 0:
        lengths = f"{len(seen.codes)}, {len(taken.codes)} and {paid.size}"
        raise ValueError(f"Messages, actions and rewards need one length, above 0, but have {lengths}.")
    if not np.isfinite(paid).all():
        raise ValueError(f"The reward at index {np.argmin(np.isfinite(paid))} is not a finite number.")
    shape, rows = (len(seen.names), len(taken.names)), len(paid)
    if shape[0] * shape[1] > MAX_LOGGED_PAIRS:
        raise ValueError(
            f"{shape[0]:,} messages and {shape[1]:,} actions make over {MAX_LOGGED_PAIRS:,} pairs, the limit."
        )
    gamma = float(schedules.discount(float(rows))) if discount is None else discount
    if not (0 <= gamma < 1 and 0 <= step_size <= 1):
        raise ValueError(
            f"The discount must be from 0 to below 1, and the step size to 1, not {gamma} and {step_size}."
        )

    # The whole log is one block: G_t = r_t + γ G_{t+1} and L_t = 1 + γ L_{t+1} go to the pair of step t.
    offset = paid.mean()
    centred, stretch = paid - offset, np.arange(rows) * STRETCHES // rows
    cell = np.ravel_multi_index((stretch, seen.codes, taken.codes), (STRETCHES, *shape))

    def summed(weights: np.ndarray | None) -> Float[np.ndarray, "stretches messages actions"]:
        ahead = None if weights is None else lfilter([1], [1, -gamma], weights[::-1])[::-1]
        return np.bincount(cell, ahead, STRETCHES * shape[0] * shape[1]).reshape(STRETCHES, *shape)

    totals = (np.bincount(stretch, weights, STRETCHES) for weights in (centred, None))
    sums = Sums(summed(centred), summed(np.ones(rows)), summed(None), *totals)
    values = advantages(sums)
    visits = sums.visits.sum(axis=0)
    logged = visits / visits.sum(axis=1, keepdims=True)
    gain = np.where(np.isfinite(values.advantage_error), values.advantage, -np.inf)
    greedy = np.where(gain.max(axis=1, keepdims=True) > 0, np.arange(shape[1]) == gain.argmax(axis=1)[:, None], logged)
    policies = (Policy(table, seen.names, taken.names) for table in (logged, logged + step_size * (greedy - logged)))
    values = values._replace(mean_reward=offset + values.mean_reward)
    return LogEstimate(seen.names, taken.names, gamma, visits, values, *policies)


def _coded(what: str, column: ArrayLike | Coded) -> Coded:
    if isinstance(column, Coded):
        return column
    values = np.asarray(column)
    if values.ndim != 1:
        raise ValueError(f"The {what} must be one column, not an array of shape {values.shape}.")
    if (missing := np.flatnonzero((values != values) | (values == None))).size:  # noqa: E711
        raise ValueError(f"The {what} have no value at index {missing[0]}.")
    values = values.astype(str) if values.dtype == object else values
    names = np.unique(values)
    return Coded(np.searchsorted(names, values), tuple(map(str, names)))
