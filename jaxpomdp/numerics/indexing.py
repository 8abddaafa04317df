"""Indexing and summing tables whose last axes run over learners, in the forms that XLA compiles well."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxpomdp.numerics import xla

PerPair = Float[Array, "messages actions *learners"]
PerMessage = Float[Array, "messages *learners"]
PerLearner = Float[Array, "*learners"]
Index = Int[Array, "*learners"]
Bits = UInt32[Array, "*learners"]
Tree = TypeVar("Tree")

MAX_UNROLLED = 8
NO_INDEX = -(2**31)  # Stands for an index that was out of range. Unlike -1, it wraps round to nothing.
UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def in_range(index: Any, size: int) -> tuple[Any, Any]:
    """The index made safe for `gather`, and whether it was a whole number from 0 to size - 1. True is 1."""
    index = index if hasattr(index, "dtype") else jnp.asarray(index)
    xp = jnp if isinstance(index, jax.Array) else np
    if not jnp.issubdtype(index.dtype, jnp.floating) and index.dtype.itemsize < 4:
        index = index.astype(np.int32)  # A narrow type could not hold `size`.
    valid = (index >= 0) & (index < size)
    if jnp.issubdtype(index.dtype, jnp.floating):
        valid &= index == xp.floor(index)
    return xp.where(valid, index, 0).astype(np.int32), valid


def gather(flat: Shaped[Array, " entries"], index: Array) -> Array:
    """flat[index], with no checks: the index must be in range."""
    return flat.at[index].get(**UNCHECKED)


def flat_index(row: Int[Array, "*steps_and_learners"], learners: tuple[int, ...]) -> Array:
    """Where each learner's entry in `row` lies, in a flattened table of shape (rows, *learners)."""
    count = math.prod(learners)
    return row * count + jnp.arange(count, dtype=row.dtype).reshape(learners)


def pick(table: Shaped[Array, "rows *learners"], row: Int[Array, "*steps_and_learners"]) -> Array:
    """Each learner's own entry of the row that it names."""
    if len(table) <= MAX_UNROLLED:  # A few vector selects are faster than one gather.
        found = jnp.broadcast_to(table[0], row.shape)
        for other in range(1, len(table)):
            found = jnp.where(row == other, table[other], found)
        return found
    return gather(table.ravel(), flat_index(row, table.shape[1:]))


def row_of(table: PerPair, message: Index) -> Float[Array, "actions *learners"]:
    messages, actions, *_ = table.shape
    if messages <= MAX_UNROLLED:
        return pick(table, jnp.broadcast_to(message, table.shape[1:]))
    rows = message * actions + jnp.arange(actions, dtype=message.dtype).reshape(-1, *(1,) * message.ndim)
    return pick(table.reshape(-1, *table.shape[2:]), rows)


def one_hot(index: Index, size: int) -> Shaped[Array, "size *learners"]:
    return jnp.arange(size, dtype=index.dtype).reshape(-1, *(1,) * index.ndim) == index


def _folded(array: Array, axis: int, pairwise: Callable, reduction: Callable) -> Array:
    """A reduction that keeps its axis. A short one is written out, so that it fuses with what is around it.

    XLA's CPU code for a long one takes the learners one by one. A loop over the axis takes them in vectors.
    """
    if array.shape[axis] <= MAX_UNROLLED:
        return functools.reduce(pairwise, jnp.split(array, array.shape[axis], axis))
    if xla.target() != "kernel":
        return reduction(array, axis, keepdims=True)
    entry = functools.partial(jax.lax.dynamic_index_in_dim, array, axis=axis % array.ndim)
    return jax.lax.fori_loop(1, array.shape[axis], lambda at, so_far: pairwise(so_far, entry(at)), entry(0))


def sum_along(array: Array, axis: int) -> Array:
    return _folded(array, axis, jnp.add, jnp.sum)


def count_of(flags: Array | bool) -> Array:
    """How many are true along the first axis, in float32."""
    return sum_along(jnp.asarray(flags, jnp.float32), 0)[0]


def table_sum(table: Array, axis: int = 0) -> Array:
    """The sum over messages and actions, which are this axis and the next."""
    return sum_along(sum_along(table, axis + 1), axis).squeeze((axis, axis + 1))


def largest(array: Array, axis: int) -> Array:
    return _folded(array, axis, jnp.maximum, jnp.max)


def smallest(array: Array, axis: int) -> Array:
    return _folded(array, axis, jnp.minimum, jnp.min)


def running_largest(array: Array) -> Array:
    """Along the first axis. A GPU takes a tree of a few launches. On a CPU one loop compiles far sooner."""
    if xla.for_gpu():
        return jax.lax.associative_scan(jnp.maximum, array)
    return jax.lax.scan(lambda most, row: (jnp.maximum(most, row),) * 2, array[0], array)[1]


def where(chosen: Array | bool, these: Tree, others: Tree) -> Tree:
    """Choose between two states, learner by learner."""
    return jax.tree.map(lambda this, other: jnp.where(chosen, this, other), these, others)


def each(function: Callable, *arguments: Any) -> Any:
    """The function of one learner, for arguments that all end in an axis of learners."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)(*arguments)


def of_rank(array: Any, rank: int) -> Array:
    """With leading axes of length 1, since `jax_numpy_rank_promotion` may forbid adding those silently."""
    return jnp.expand_dims(array, range(rank - jnp.ndim(array)))


def pair_mask(table: PerPair, message: Index, action: Index) -> Array:
    """True at each learner's (message, action)."""
    messages, actions, *_ = table.shape
    return one_hot(jnp.asarray(message), messages)[:, None] & one_hot(jnp.asarray(action), actions)[None]


def ratio_or_zero(top: Array, bottom: Array) -> Array:
    """0 where the bottom is 0. Adding a small number to it instead would bring in a scale."""
    return jnp.where(bottom == 0, 0, top / bottom)


def power(base: Array, exponent: Any) -> Array:
    """Of a positive base. For `**` the CPU back end calls the C library once for each entry."""
    return jnp.exp(exponent * jnp.log(base))
