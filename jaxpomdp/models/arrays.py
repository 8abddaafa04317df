"""Checking the dense arrays that a user builds a model from."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxpomdp.models.rows import numbered


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """What `Model.from_arrays` gives where an array is traced. Only the values of `jaxpomdp.exact` take it."""

    transitions: Float[Array, "actions states states"]
    observations: Float[Array, "actions states messages"]
    rewards: Float[Array, "#actions #states #states #messages"]
    start: Float[Array, " states"]
    actions: tuple[str, ...]
    messages: tuple[str, ...]
    discount: float | None
    time_limit: int | None
    offered: None = None


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for tree in trees for leaf in jax.tree.leaves(tree))


def checked(
    transitions: ArrayLike, observations: ArrayLike | None, rewards: ArrayLike, start: ArrayLike | None
) -> tuple[Any, Any, Any, Any]:
    """T[a, s, s'], O[a, s', m], R[a, s, s', m] with axes of length 1 for all, and P(s)."""
    traced = is_traced(transitions, observations, rewards, start)
    xp, convert = (jnp, lambda _, array: jnp.asarray(array, float)) if traced else (np, numbers)
    moves = convert("transitions", transitions)
    if moves.ndim != 3 or moves.shape[1] != moves.shape[2] or not moves.size:
        raise ValueError(f"transitions has shape {moves.shape}, but its axes must be [action, state, next state].")
    num_actions, num_states, _ = moves.shape
    seen = xp.eye(num_states) if observations is None else convert("observations", observations)
    seen = xp.broadcast_to(seen, (num_actions, *seen.shape)) if seen.ndim == 2 else seen
    num_messages = seen.shape[-1] if seen.ndim else 1
    check_shape("observations", seen, (num_actions, num_states, num_messages), "[action, next state, message]")
    paid = convert("rewards", rewards)
    full = (num_actions, num_states, num_states, num_messages)
    if not 2 <= paid.ndim <= 4 or any(size not in (1, n) for size, n in zip(paid.shape, full, strict=False)):
        raise ValueError(f"rewards has shape {paid.shape}, but it needs {full[:2]}, {full[:3]} or {full}.")
    first = xp.full(num_states, 1 / num_states) if start is None else convert("start", start)
    check_shape("start", first, (num_states,), "[state]")
    return moves, seen, paid.reshape(paid.shape + (1,) * (4 - paid.ndim)), first


def numbers(what: str, array: ArrayLike) -> np.ndarray:
    values = np.array(array, dtype=np.float64)
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"{what}{place} is {values[tuple(place)]}, but every entry must be finite.")
    return values


def check_shape(what: str, array: Any, shape: tuple[int, ...], axes: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but it needs {shape}, that is {axes}.")


def named(what: str, names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return numbered(count)
    if len(names) != count:
        raise ValueError(f"{len(names)} names were given for {count} {what}.")
    [(name, times)] = Counter(map(str, names)).most_common(1)
    if times > 1:
        raise ValueError(f"The name {name!r} stands {times} times among the {what}.")
    return tuple(map(str, names))
