"""The values that a learner's average reward is measured against."""

from typing import NamedTuple

import numpy as np


class Reference(NamedTuple):
    uniform: float
    best_deterministic: float
    exhaustive: bool  # Whether every deterministic policy was tried.
    best_found: float  # A lower bound on the best memoryless policy.
    upper_bound: float  # The fully observed optimum.
    obstacle: str | None  # Why there is no score, if there is none.

    def score(self, average_reward: np.ndarray) -> np.ndarray:
        """(R - uniform) / (best found - uniform), or NaN where that means nothing."""
        return (average_reward - self.uniform) / (np.nan if self.obstacle else self.best_found - self.uniform)
