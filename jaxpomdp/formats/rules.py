"""The entries of a table in a file, kept as rules so that cost follows the file and not the dense table."""

import math
from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxpomdp.models.rows import Indices, check_sizes

ALL = -1  # The wildcard, in place of an index.
EACH = -2  # In place of an index too: an axis that the numbers of a block run through.
PIECE = 2**18  # Cells looked up at once. Each takes an index for every axis, and a table can have dozens.


class _Group(NamedTuple):
    """The rules that have their wildcards on the same axes, at most one for each cell."""

    fixed: tuple[bool, ...]
    keys: Int[np.ndarray, " rules"]  # Sorted flat indices, with 0 on the wildcard axes.
    order: Int[np.ndarray, " rules"]
    values: Float[np.ndarray, " rules"]


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Rules(NamedTuple):
    """A table in which the last rule to touch a cell sets it, and untouched cells are 0."""

    shape: tuple[int, ...]
    groups: list[_Group]

    @property
    def depends_on(self) -> tuple[bool, ...]:
        return tuple(any(group.fixed[axis] for group in self.groups) for axis in range(len(self.shape)))

    def at(self, *indices: Indices) -> Float[np.ndarray, " cells"]:
        values, latest = np.zeros(len(indices[0])), np.full(len(indices[0]), -1)
        for group in self.groups:
            keys = np.zeros(len(values), np.int64)
            for index, stride, fixed in zip(indices, _strides(self.shape), group.fixed, strict=True):
                if fixed:
                    keys += index.astype(np.int64) * stride
            rule = np.searchsorted(group.keys, keys).clip(max=len(group.keys) - 1)
            wins = (group.keys[rule] == keys) & (group.order[rule] > latest)
            values[wins], latest[wins] = group.values[rule[wins]], group.order[rule[wins]]
        return values

    def matrix(self) -> sparse.csr_array:
        """The table with all axes but the last merged into rows. Only cells that a non-zero rule touches are built."""
        shape = (math.prod(self.shape[:-1]), self.shape[-1])
        candidates, total = [np.zeros(0, np.int64)], 0
        check_sizes(1, 1, 1, entries=shape[0])  # Every row needs an entry.
        for group in self.groups:
            keys = group.keys[group.values != 0]
            axes = zip(self.shape, _strides(self.shape), group.fixed, strict=True)
            wildcards = [(size, stride) for size, stride, fixed in axes if not fixed]
            total += len(keys) * math.prod(size for size, _ in wildcards)
            check_sizes(1, 1, 1, entries=total)
            for size, stride in wildcards:
                keys = (keys[:, None] + np.arange(size) * stride).ravel()
            candidates.append(keys)
        keys = np.sort(np.concatenate(candidates))
        keys = keys[np.diff(keys, prepend=-1) > 0]
        pieces = np.array_split(keys, len(keys) // PIECE + 1)
        values = np.concatenate([self.at(*np.unravel_index(piece, self.shape)) for piece in pieces])
        return sparse.csr_array((values, np.divmod(keys, shape[1])), shape=shape)


class RuleLog:
    """Collects rules in file order."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape
        self._strides = _strides(shape)
        self._count = 0
        self._columns: defaultdict[tuple[bool, ...], tuple[array, array, array]] = defaultdict(
            lambda: (array("q"), array("q"), array("d"))
        )

    def _key(self, place: list[int]) -> int:
        return sum(index * stride for index, stride in zip(place, self._strides, strict=False) if index >= 0)

    def fill(self, place: list[int], value: float) -> None:
        """Set every cell under `place`, which gives the leading indices."""
        free = len(self.shape) - len(place)
        keys, order, values = self._columns[(*(index >= 0 for index in place), *(False,) * free)]
        keys.append(self._key(place))
        order.append(self._count)
        values.append(value)
        self._count += 1

    def block(self, place: list[int], cells: Indices, entries: np.ndarray) -> None:
        """Clear what is under `place`, then set `cells`, which are flat indices into its axes marked EACH."""
        self.fill(place, 0.0)
        if not len(cells):
            return
        check_sizes(1, 1, 1, entries=self._count + len(cells))
        free = len(self.shape) - len(place)
        keys, order, values = self._columns[(*(index != ALL for index in place), *(False,) * free)]
        axes = [axis for axis, index in enumerate(place) if index == EACH]
        indices = np.unravel_index(cells, [self.shape[axis] for axis in axes])
        offsets = sum(index * self._strides[axis] for index, axis in zip(indices, axes, strict=True))
        keys.frombytes(np.asarray(self._key(place) + offsets, np.int64).tobytes())
        order.frombytes(np.full(len(cells), self._count, np.int64).tobytes())
        values.frombytes(entries.astype(np.float64).tobytes())
        self._count += len(cells)

    def numbers(self, place: list[int], values: list[float]) -> None:
        """Set what is under `place` to `values`, which run through its axes marked EACH, the last fastest."""
        if EACH not in place:
            return self.fill(place, values[0])
        block = np.array(values)
        self.block(place, np.flatnonzero(block), block[block != 0])

    def identity(self, place: list[int], size: int) -> None:
        self.block(place, np.arange(size) * (size + 1), np.ones(size))

    def rules(self) -> Rules:
        groups = []
        for fixed, columns in self._columns.items():
            keys, order, values = (np.array(column)[::-1] for column in columns)
            keys, last = np.unique(keys, return_index=True)
            groups.append(_Group(fixed, keys, order[last], values[last]))
        return Rules(self.shape, groups)
