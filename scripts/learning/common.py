"""What the parts share: their sizes, and a cell of a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from jaxpomdp.report.intervals import ranked

Entry = TypeVar("Entry")


class Sizes(NamedTuple):
    seeds: int
    shrink: int
    folders: list[Path]

    def steps(self, full: float) -> int:
        return 1000 * max(1, int(full) // self.shrink // 1000)

    def some(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        return entries[: max(1, len(entries) // self.shrink)]


def median_and_worst(values: np.ndarray, form: str = ".4g") -> str:
    """A learner that failed is the worst."""
    ordered = ranked(np.ravel(values))
    return f"{np.median(ordered):{form}} ({ordered[0]:{form}})"
