"""Elimination without subtraction on a large sparse chain: slower than LU, but accurate however slowly it mixes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxpomdp.models.model import MAX_ENTRIES, row_indices

# A node left less often than this counts as closed, which keeps expected times inside float64.
NEVER = 1e-250


class _Round(NamedTuple):
    """Nodes that were removed together. No move joins two of them."""

    removed: np.ndarray
    kept: np.ndarray
    entering: sparse.csr_array  # [kept, removed]
    onward: sparse.csr_array  # [removed, kept]: where the chain goes when it leaves.
    sojourn: np.ndarray  # Visits to a removed node before it does.


class Reduction:
    """A chain watched on ever fewer nodes, until one node of each closed class is left."""

    def __init__(self, moves: sparse.csr_array) -> None:
        self.size = moves.shape[0]
        self.roots, self._time = np.arange(self.size), np.ones(self.size)  # Steps from each to the next that is kept.
        self._rounds: list[_Round] = []
        tie_break = np.random.default_rng(0).random(self.size)
        while True:
            rows = row_indices(moves)
            moves.data[rows == moves.indices] = 0
            leaving = moves.sum(axis=1)
            closed = leaving < NEVER * self._time
            if closed.all():
                return
            moves.data[closed[rows]] = 0
            moves.eliminate_zeros()
            if moves.nnz > MAX_ENTRIES:
                raise ValueError(f"This policy's chain of {self.size:,} nodes is too large to be solved accurately.")
            # Take each node that would cause less fill than all its neighbours.
            source, target = row_indices(moves), moves.indices
            fill = np.diff(moves.indptr) * np.bincount(target, minlength=len(closed)) + tie_break[self.roots]
            fill[closed], chosen = np.inf, ~closed
            chosen[np.where(fill[source] > fill[target], source, target)] = False

            sojourn, staying = 1 / leaving[chosen], moves[~chosen]
            entering, onward = staying[:, chosen], sparse.diags_array(sojourn) @ moves[chosen][:, ~chosen]
            self._rounds.append(_Round(self.roots[chosen], self.roots[~chosen], entering, onward, sojourn))
            self.roots, self._time = (
                self.roots[~chosen],
                self._time[~chosen] + entering @ (self._time[chosen] * sojourn),
            )
            moves = sparse.csr_array(staying[:, ~chosen] + entering @ onward)

    def spread(self, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """start · P*, and the expected visits to each node before the first to a root."""
        visits, occupancy = start.copy(), np.zeros(self.size)
        for removed, kept, _, onward, _ in self._rounds:
            visits[kept] += visits[removed] @ onward
        occupancy[self.roots], visits[self.roots] = visits[self.roots] / self._time, 0
        for removed, kept, entering, _, sojourn in reversed(self._rounds):
            occupancy[removed] = occupancy[kept] @ entering * sojourn
            visits[removed] = (visits[removed] + visits[kept] @ entering) * sojourn
        return occupancy, visits

    def collect(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P* r, and the expected sum of r from each node until the first visit to a root."""
        total, gain = reward.copy(), np.zeros(self.size)
        for removed, kept, entering, _, sojourn in self._rounds:
            total[kept] += entering @ (total[removed] * sojourn)
        gain[self.roots], total[self.roots] = total[self.roots] / self._time, 0
        for removed, kept, _, onward, sojourn in reversed(self._rounds):
            gain[removed] = onward @ gain[kept]
            total[removed] = total[removed] * sojourn + onward @ total[kept]
        return gain, total
