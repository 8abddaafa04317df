"""What the parts share: their sizes, finding a model, and a cell of a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

import jaxpomdp
from jaxpomdp import Model
from jaxpomdp.models.catalog import BUILT_IN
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

    def model(self, name: str) -> Model | None:
        """A built-in problem, a public file in one of the folders, or a Gymnasium task."""
        if name.partition(":")[0] in BUILT_IN:
            return jaxpomdp.load(name)
        if "-v" in name:
            return Model.from_gymnasium(name.removesuffix(" without a time limit"), time_limit=" " not in name)
        return next((jaxpomdp.load(folder / name) for folder in self.folders if (folder / name).exists()), None)


def median_and_worst(values: np.ndarray, form: str = ".4g") -> str:
    """A learner that failed is the worst."""
    ordered = ranked(np.ravel(values))
    return f"{np.median(ordered):{form}} ({ordered[0]:{form}})"
