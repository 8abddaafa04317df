"""Multiplying the tables of single variables out into T, O and R, visiting only what can happen."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxpomdp.formats.rules import Rules
from jaxpomdp.models.rows import Indices, check_sizes, row_indices

ACTION, STATE, NEXT_STATE, MESSAGE = range(4)  # The axes of R.


class Variable(NamedTuple):
    """One digit of the number of an action, a state or a message."""

    name: str
    values: dict[str, int]
    axis: int
    stride: int

    @property
    def size(self) -> int:
        return len(self.values)

    def of(self, numbers: Mapping[int, Indices]) -> Indices:
        return numbers[self.axis] // self.stride % self.size


class Factor(NamedTuple):
    """P(variables | parents). Rows and columns count row-major over the two."""

    parents: list[Variable]
    variables: list[Variable]
    table: sparse.csr_array


class Payment(NamedTuple):
    parents: list[Variable]
    rules: Rules


def combined(variables: Sequence[Variable], numbers: Mapping[int, Indices], count: int) -> Indices:
    """The row-major number of the values that these variables have."""
    total = np.zeros(count, np.int64)
    for variable in variables:
        total = total * variable.size + variable.of(numbers)
    return total


def multiplied(factors: Sequence[Factor], given: Mapping[int, int], axis: int, size: int) -> sparse.csr_array:
    """The distribution on `axis` for each cell of the `given` axes and sizes. A factor must follow its parents'."""
    count = math.prod(given.values())
    numbers = dict(zip(given, np.indices(tuple(given.values())).reshape(len(given), count), strict=True))
    check_sizes(1, 1, 1, _least_entries(factors, numbers, count))
    row, column, chance = np.arange(count), np.zeros(count, np.int64), np.ones(count)
    for parents, variables, table in factors:
        needed = {other: numbers[other][row] for other in {parent.axis for parent in parents} - {axis}}
        rows = combined(parents, needed | {axis: column}, len(row))
        check_sizes(1, 1, 1, int(np.diff(table.indptr)[rows].sum()))
        drawn = table[rows]
        origin = row_indices(drawn)
        row, column, chance = row[origin], column[origin], chance[origin] * drawn.data
        values = np.unravel_index(drawn.indices, [variable.size for variable in variables])
        column += sum(value * variable.stride for value, variable in zip(values, variables, strict=True))
    return sparse.csr_array((chance, (row, column)), shape=(count, size))


def _least_entries(factors: Sequence[Factor], numbers: Mapping[int, Indices], count: int) -> int:
    """How many entries the product has, without building it. If one factor draws a parent, there may be more."""
    entries = np.ones(count, np.int64)
    for parents, _, table in factors:
        lengths = np.diff(table.indptr)
        known = all(parent.axis in numbers for parent in parents)
        entries *= lengths[combined(parents, numbers, count)] if known else lengths.min()
    return int(entries.sum())


def paid(payments: Sequence[Payment], *indices: Indices) -> Float[np.ndarray, " cells"]:
    numbers, total = dict(enumerate(indices)), np.zeros(len(indices[0]))
    for parents, rules in payments:
        total += rules.at(*(parent.of(numbers) for parent in parents), np.zeros(len(total), np.int64))
    return total
