"""The tabular POMDP, stored sparsely and in float64."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import sparse

from jaxpomdp.checks.arguments import SUM_TOLERANCE

# These keep every flat index of R[a, s, s', m] inside int64, and every (message, action) pair inside 26 bits.
MAX_SIZE = 10**6  # states, actions or messages
MAX_PAIRS = 5 * 10**6  # states × actions, and messages × actions
MAX_ENTRIES = 3 * 10**7  # non-zero entries of one table

Indices = Int[np.ndarray, " cells"]


class Reward(NamedTuple):
    """R(a, s, s', m) as a function of index arrays: the dense table can be gigabytes where the file is not."""

    at: Callable[[Indices, Indices, Indices, Indices], Float[np.ndarray, " cells"]]
    depends_on: tuple[bool, ...]  # One flag per argument. False promises that the argument changes nothing.


class Outcomes(NamedTuple):
    """Steps that can happen, ordered by action and then state."""

    action: Indices
    state: Indices
    next_state: Indices
    message: Indices
    probability: Float[np.ndarray, " cells"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A POMDP. Action a in state s draws s' from T[a, s], then m from O[a, s'], and pays R(a, s, s', m).

    Make one with `jaxpomdp.load` or `Model.from_arrays`. Row a * num_states + s of `transitions` is T[a, s],
    and the same row of `emissions` is O[a, s].
    """

    states: tuple[str, ...]
    actions: tuple[str, ...]
    messages: tuple[str, ...]
    start: Float[np.ndarray, " states"]
    transitions: sparse.csr_array
    emissions: sparse.csr_array
    reward: Reward
    name: str = "model"
    discount: float | None = None
    values: str = "reward"  # As the file had it. `reward` has a cost's sign flipped already.
    first_override: sparse.csr_array | None = None
    # Wrappers set these. A state that is terminal stays so when a memory beside it can still change.
    terminal_override: Bool[np.ndarray, " states"] | None = None
    ends: Bool[np.ndarray, " states"] | None = None  # A step from here completes an episode and starts the next.
    cuts: Bool[np.ndarray, " states"] | None = None  # A step from here cuts an episode short and starts the next.
    memory_size: int = 1

    @property
    def num_states(self) -> int:
        return len(self.states)

    @property
    def num_actions(self) -> int:
        return len(self.actions)

    @property
    def num_messages(self) -> int:
        return len(self.messages)

    @property
    def has_episodes(self) -> bool:
        """Whether restarts have been added."""
        return self.ends is not None or self.cuts is not None

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, states={self.num_states}, actions={self.num_actions}, messages={self.num_messages})"
        )

    @functools.cached_property
    def first_messages(self) -> sparse.csr_array:
        """P(first message | first state): the mean of O over actions, unless overridden."""
        if self.first_override is not None:
            return self.first_override
        # Taken about the first action's rows, the mean of equal rows is that row to the last bit.
        first = self.emissions[: self.num_states]
        others = self.emissions - first[np.tile(np.arange(self.num_states), self.num_actions)]
        return sparse.csr_array(first + mean_over_actions(others, self.num_actions))

    @functools.cached_property
    def terminal(self) -> Bool[np.ndarray, " states"]:
        """The states that no action leaves."""
        if self.terminal_override is not None:
            return self.terminal_override
        steps = self.moves()
        return np.bincount(steps.state[steps.state != steps.next_state], minlength=self.num_states) == 0

    def moves(self) -> Outcomes:
        """Every (a, s, s') with T > 0. Messages are left at 0."""
        action, state = np.divmod(row_indices(self.transitions), self.num_states)
        return Outcomes(action, state, self.transitions.indices, np.zeros_like(state), self.transitions.data)

    @functools.cached_property
    def num_outcomes(self) -> int:
        moves = self.moves()
        return int(np.diff(self.emissions.indptr)[moves.action * self.num_states + moves.next_state].sum())

    def with_messages(self, moves: Outcomes) -> Outcomes:
        """Split each move by the message that follows it."""
        drawn = self.emissions[moves.action * self.num_states + moves.next_state]
        move = row_indices(drawn)
        action, state, next_state, _, probability = (column[move] for column in moves)
        return Outcomes(action, state, next_state, drawn.indices, probability * drawn.data)

    def paid(self, moves: Outcomes) -> Iterator[tuple[Outcomes, Float[np.ndarray, " cells"]]]:
        """The rewards of these moves, split by message only if that matters, in pieces of bounded size."""
        by_message = self.reward.depends_on[3]
        size = max(1, 2**20 // (np.diff(self.emissions.indptr).max() if by_message else 1))
        for begin in range(0, len(moves.state), size):
            piece = Outcomes(*(column[begin : begin + size] for column in moves))
            piece = self.with_messages(piece) if by_message else piece
            yield piece, self.reward.at(*piece[:4])

    @functools.cached_property
    def mean_reward(self) -> Float[np.ndarray, "actions states"]:
        total = np.zeros((self.num_actions, self.num_states))
        for piece, reward in self.paid(self.moves()):
            np.add.at(total, (piece.action, piece.state), piece.probability * reward)
        return total

    @functools.cached_property
    def hash(self) -> str:
        """SHA-256 of the numbers that a learner's run depends on. Names and comments do not count."""
        digest = hashlib.sha256(self.start.astype("<f8").tobytes())
        for table in self.transitions, self.emissions, self.first_messages:
            for integers in table.shape, table.indptr, table.indices:
                digest.update(np.asarray(integers, "<i8").tobytes())
            digest.update(table.data.astype("<f8").tobytes())
        for _, reward in self.paid(self.moves()):
            digest.update((reward + 0.0).astype("<f8").tobytes())  # Adding 0.0 turns -0.0 into 0.0.
        return digest.hexdigest()

    def with_first_messages(self, table: ArrayLike) -> "Model":
        """The same model, with the first message drawn from table[first state, message]."""
        table = _numbers("first_messages", table)
        _check_shape("first_messages", table, (self.num_states, self.num_messages), "[state, message]")
        rows = normalised(table, lambda row: f"the first messages in state {self.states[row]!r}")
        return dataclasses.replace(self, first_override=rows)

    @staticmethod
    def from_arrays(
        transitions: ArrayLike,
        observations: ArrayLike | None,
        rewards: ArrayLike,
        start: ArrayLike | None = None,
        *,
        states: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        messages: Sequence[str] | None = None,
        discount: float | None = None,
        name: str = "model",
    ) -> "Model":
        """Build a model from NumPy or JAX arrays.

        Args:
            transitions: T[a, s, s'].
            observations: O[a, s', m], or O[s', m] for all actions, or None if the message is the state.
            rewards: R[a, s], R[a, s, s'] or R[a, s, s', m]. An axis of length 1 stands for all.
            start: P(s), uniform if left out.
        """
        moves = _numbers("transitions", transitions)
        if moves.ndim != 3 or moves.shape[1] != moves.shape[2] or not moves.size:
            raise ValueError(f"transitions has shape {moves.shape}, but its axes must be [action, state, next state].")
        num_actions, num_states, _ = moves.shape
        seen = np.eye(num_states) if observations is None else _numbers("observations", observations)
        seen = np.broadcast_to(seen, (num_actions, *seen.shape)) if seen.ndim == 2 else seen
        num_messages = seen.shape[-1] if seen.ndim else 1
        _check_shape("observations", seen, (num_actions, num_states, num_messages), "[action, next state, message]")
        paid = _numbers("rewards", rewards)
        full = (num_actions, num_states, num_states, num_messages)
        if not 2 <= paid.ndim <= 4 or any(size not in (1, n) for size, n in zip(paid.shape, full, strict=False)):
            raise ValueError(f"rewards has shape {paid.shape}, but it needs {full[:2]}, {full[:3]} or {full}.")
        first = np.full(num_states, 1 / num_states) if start is None else _numbers("start", start)
        _check_shape("start", first, (num_states,), "[state]")
        return checked_model(
            states=_names("states", states, num_states),
            actions=_names("actions", actions, num_actions),
            messages=_names("messages", states if observations is None and messages is None else messages, full[3]),
            start=first,
            transitions=moves.reshape(-1, num_states),
            emissions=seen.reshape(num_actions * num_states, num_messages),
            reward=table_reward(paid),
            discount=discount,
            name=name,
        )


def checked_model(
    *,
    states: tuple[str, ...],
    actions: tuple[str, ...],
    messages: tuple[str, ...],
    start: np.ndarray,
    transitions: np.ndarray | sparse.sparray,
    emissions: np.ndarray | sparse.sparray,
    reward: Reward,
    name: str,
    discount: float | None = None,
    values: str = "reward",
) -> Model:
    """A model whose rows have been checked and renormalised."""
    check_sizes(len(states), len(actions), len(messages))
    if discount is not None and not 0 <= discount <= 1:
        raise ValueError(f"the discount is {discount}, but it must be from 0 to 1.")

    def place(row: int) -> str:
        return f"action {actions[row // len(states)]!r}, state {states[row % len(states)]!r}"

    return Model(
        states=states,
        actions=actions,
        messages=messages,
        start=normalised(start[None], lambda _: "the start probabilities").toarray()[0],
        transitions=normalised(transitions, lambda row: f"the transitions (T) for {place(row)}"),
        emissions=normalised(emissions, lambda row: f"the observations (O) for {place(row)}"),
        reward=reward,
        name=name,
        discount=None if discount is None else float(discount),
        values=values,
    )


def check_sizes(states: int, actions: int, messages: int, entries: int = 0) -> None:
    """Refuse a model past the limits. Call it before allocating anything of that size."""
    for what, size, limit in (
        ("states", states, MAX_SIZE),
        ("actions", actions, MAX_SIZE),
        ("observations", messages, MAX_SIZE),
        ("pairs of state and action", states * actions, MAX_PAIRS),
        ("pairs of observation and action", messages * actions, MAX_PAIRS),
        ("non-zero entries in one table", entries, MAX_ENTRIES),
    ):
        if size > limit:
            raise ValueError(f"the model is too large: it has {size:,} {what}, and the limit is {limit:,}.")


def normalised(table: np.ndarray | sparse.sparray, describe: Callable[[int], str]) -> sparse.csr_array:
    """Rows that sum to 1, or an error about the first row that is no distribution."""
    rows = sparse.csr_array(table, dtype=np.float64, copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    owner = row_indices(rows)
    if (negative := np.flatnonzero(rows.data < 0)).size:
        raise ValueError(f"{describe(owner[negative[0]])} include {rows.data[negative[0]]:g}, which is below 0.")
    sums = np.bincount(owner, rows.data, minlength=rows.shape[0])
    if (wrong := np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE)).size:
        raise ValueError(
            f"{describe(wrong[0])} sum to {sums[wrong[0]]:.6g}. "
            "Correct them, or add the missing entries, so that they sum to 1."
        )
    # A row that is 1 but for rounding keeps its bits, so that a saved model reads back the same.
    rows.data /= np.where(np.abs(sums - 1) > 1e-15 * np.diff(rows.indptr), sums, 1)[owner]
    return rows


def row_indices(table: sparse.csr_array) -> Indices:
    """The row of each stored entry."""
    return np.repeat(np.arange(table.shape[0]), np.diff(table.indptr))


def mean_over_actions(table: sparse.csr_array, num_actions: int) -> sparse.csr_array:
    """Average T or O over its actions, which leaves one row per state."""
    num_states = table.shape[0] // num_actions
    cells = (row_indices(table) % num_states, table.indices)
    return sparse.csr_array((table.data / num_actions, cells), shape=(num_states, table.shape[1]))


def table_reward(table: np.ndarray) -> Reward:
    """The reward held in R[a, s], R[a, s, s'] or R[a, s, s', m], where an axis of length 1 stands for all."""
    table = table.reshape(table.shape + (1,) * (4 - table.ndim))
    return Reward(functools.partial(_look_up, table), tuple(np.greater(table.shape, 1).tolist()))


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _look_up(table: np.ndarray, *indices: Indices) -> Float[np.ndarray, " cells"]:
    return table[tuple(index * (table.shape[axis] > 1) for axis, index in enumerate(indices))]


def _numbers(what: str, array: ArrayLike) -> np.ndarray:
    numbers = np.array(array, dtype=np.float64)
    if not np.isfinite(numbers).all():
        place = np.argwhere(~np.isfinite(numbers))[0].tolist()
        raise ValueError(f"{what}{place} is {numbers[tuple(place)]}, but every entry must be finite.")
    return numbers


def _check_shape(what: str, array: np.ndarray, shape: tuple[int, ...], axes: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but it needs {shape}, that is {axes}.")


def _names(what: str, names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return numbered(count)
    if len(names) != count:
        raise ValueError(f"{len(names)} names were given for {count} {what}.")
    [(name, times)] = Counter(map(str, names)).most_common(1)
    if times > 1:
        raise ValueError(f"The name {name!r} stands {times} times among the {what}.")
    return tuple(map(str, names))
