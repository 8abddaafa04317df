"""Which states a file's moves can lead to."""

import numpy as np
from jaxtyping import Bool
from scipy import sparse
from scipy.sparse import csgraph


def reached(moves: sparse.sparray, start: np.ndarray) -> Bool[np.ndarray, " states"]:
    return np.isfinite(csgraph.dijkstra(moves, indices=np.flatnonzero(start), unweighted=True, min_only=True))
