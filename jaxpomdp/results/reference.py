"""The values that a learner's is measured against."""

from typing import Any, NamedTuple

import numpy as np


class Reference(NamedTuple):
    uniform: float
    best_deterministic: float
    exhaustive: bool  # Whether every deterministic policy was tried.
    best_found: float  # A lower bound on the best memoryless policy, and no less than any learner's value.
    upper_bound: float  # The fully observed optimum.
    obstacle: str | None  # Why there is no score, if there is none.

    @staticmethod
    def of(solution: Any) -> "Reference":
        """From what `exact.solve` gives."""
        pure, obstacle = solution.deterministic, solution.obstacle
        return Reference(
            solution.uniform, pure.value, pure.exhaustive, solution.best.value, solution.fully_observed_bound, obstacle
        )

    def regret(self, value: np.ndarray) -> np.ndarray:
        """best found - value, or 0 where that is only rounding."""
        with np.errstate(invalid="ignore"):
            return np.where(np.isclose(value, self.best_found, rtol=1e-13, atol=0), 0, self.best_found - value)

    def score(self, value: np.ndarray) -> np.ndarray:
        """(value - uniform) / (best found - uniform), or NaN where that means nothing."""
        with np.errstate(invalid="ignore"):
            return (value - self.uniform) / (np.nan if self.obstacle else self.best_found - self.uniform)
