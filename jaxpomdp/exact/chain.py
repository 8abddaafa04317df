"""The Markov chain that a memoryless policy makes of a model."""

import functools
import weakref
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxpomdp.exact import limits
from jaxpomdp.exact.limits import Limit, PerNode
from jaxpomdp.models.model import Model, check_sizes, mean_over_actions, row_indices

Policies = Float[np.ndarray, "policies messages actions"]
MAX_DENSE = 160  # Up to here, elimination over a batch of policies is faster than a sparse solve of each.
MAX_FACTORISED = 2000  # Past this, the factors of a well-connected chain cost far more than iterating.


class Chain:
    """A model as a decision process on nodes.

    A message may depend on the last action, so states alone are not Markov. A node is a state together with the
    distribution of its message; actions that give the same distribution share a node. If O ignores the action,
    nodes are states. The nodes that the start can reach are kept, or with `everywhere` all of them.
    """

    def __init__(self, model: Model, *, everywhere: bool = False) -> None:
        self.num_messages, self.num_actions = model.num_messages, model.num_actions
        states, actions = model.num_states, model.num_actions
        shown = sparse.vstack([model.emissions, model.first_messages], format="csr")
        node_of, row_of = _distinct_rows(shown, states)
        state = row_of % states
        moves = model.transitions
        targets = node_of[row_indices(moves) // states * states + moves.indices]
        arrivals = sparse.csr_array((moves.data, targets, moves.indptr), shape=(actions * states, len(state)))
        check_sizes(1, 1, 1, int(np.diff(moves.indptr).reshape(actions, states).sum(axis=0)[state].sum()))
        start = np.bincount(node_of[actions * states :], model.start, len(state))
        kept = np.arange(len(state))
        if not everywhere:
            kept = limits.reachable(mean_over_actions(arrivals, actions)[state], start)

        self.size = len(kept)
        self.state, self.start = state[kept], start[kept]
        self.shown = shown[row_of[kept]]  # P(message | node)
        self.reward = model.mean_reward.T[self.state]  # [node, action]
        # Row node * actions + action is the distribution of the next node.
        self.moves = arrivals[(self.state[:, None] + states * np.arange(actions)).ravel()][:, kept]
        rows = row_indices(self.moves)
        self._cells, cell = np.unique(rows // actions * self.size + self.moves.indices, return_inverse=True)
        self._mix = sparse.csr_array((self.moves.data, (cell, rows)), shape=(len(self._cells), self.size * actions))

    @property
    def is_dense(self) -> bool:
        return self.size <= MAX_DENSE

    @property
    def cost(self) -> float:
        """Rough seconds to solve one policy. It sets budgets, which then do not depend on the machine."""
        return 1e-6 + 3e-8 * self.size**2 if self.is_dense else 2e-3 + 1e-6 * len(self._cells)

    def batches(self, policies: Policies) -> Iterator[Policies]:
        """Split policies so that each batch's tables take a few megabytes."""
        entries = max(self.size**2 if self.is_dense else len(self._cells), self.size * self.num_actions)
        size = max(2, 2**20 // max(entries, self.num_messages * self.num_actions))
        return (policies[begin : begin + size] for begin in range(0, max(len(policies), 1), size))

    def weights(self, policies: Policies) -> Float[np.ndarray, "nodes actions policies"]:
        """P(action | node)."""
        by_message = np.moveaxis(policies, 0, -1).reshape(self.num_messages, -1)
        return (self.shown @ by_message).reshape(self.size, self.num_actions, len(policies))

    def solve(self, policies: Policies, discount: float = 1, *, values: bool = False) -> tuple[Limit, PerNode]:
        """The limit under each policy, and the mean reward at each node. Only `values` adds gains and biases."""
        count = len(policies)
        # NumPy sums a lone column in another order than one of several, which would change the last bit.
        weights = self.weights(policies.repeat(2, axis=0) if count == 1 and self.is_dense else policies)
        reward = (weights * self.reward[..., None]).sum(axis=1)
        entries = self._mix @ weights.reshape(self.size * self.num_actions, -1)
        if self.is_dense:
            moves = np.zeros((self.size**2, entries.shape[1]))
            moves[self._cells] = entries
            moves = moves.reshape(self.size, self.size, entries.shape[1])
            limit = limits.dense_limit(moves, self.start, reward if values else None, discount)
            return Limit(*(part[:, :count] for part in limit)), reward[:, :count]
        parts = np.empty((4, self.size, count))
        for index in range(count):
            paid = reward[:, index] if values else None
            moves = self._matrix(entries[:, index])
            parts[..., index] = limits.sparse_limit(moves, self.start, paid, discount, iterate=self._mixes_fast)
        return Limit(*parts), reward

    def reward_rate(self, policies: Policies, discount: float = 1) -> Float[np.ndarray, " policies"]:
        """The average reward, or (1 - γ) times the discounted value."""
        solved = (self.solve(batch, discount) for batch in self.batches(policies))
        return np.concatenate([total_over_nodes(limit.occupancy * reward) for limit, reward in solved])

    def ahead(self, values: PerNode) -> Float[np.ndarray, "nodes actions policies"]:
        """The expected value of the next node."""
        return (self.moves @ values).reshape(self.size, self.num_actions, -1)

    def by_message(self, table: Float[np.ndarray, "nodes actions policies"]) -> Policies:
        """Σ P(message | node) table[node], with policies first."""
        total = self.shown.T @ table.reshape(self.size, -1)
        return np.moveaxis(total.reshape(self.num_messages, *table.shape[1:]), -1, 0)

    @functools.cached_property
    def uniform_moves(self) -> sparse.csr_array:
        return self._matrix(self._mix.sum(axis=1) / self.num_actions)

    def _matrix(self, entries: np.ndarray) -> sparse.csr_array:
        used = entries > 0
        return sparse.csr_array((entries[used], np.divmod(self._cells[used], self.size)), shape=(self.size,) * 2)

    @functools.cached_property
    def _mixes_fast(self) -> bool:
        """Iteration converges quickly on just the well-connected chains whose factors would fill in."""
        if self.size <= MAX_FACTORISED:
            return False
        probe = sparse.eye_array(self.size) - 0.999 * self.uniform_moves
        return limits.krylov(probe, np.sin(np.arange(self.size)), rounds=1) is not None


_chains: weakref.WeakKeyDictionary[Model, Chain] = weakref.WeakKeyDictionary()


def chain_of(model: Model) -> Chain:
    """The model's chain, built once."""
    if model not in _chains:
        _chains[model] = Chain(model)
    return _chains[model]


def total_over_nodes(table: PerNode) -> Float[np.ndarray, " policies"]:
    """A sum whose order, and so whose last bit, does not depend on the number of policies."""
    return np.cumsum(table, axis=0)[-1]


def _distinct_rows(shown: sparse.csr_array, states: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct (state, row) pairs. Returns each row's number, and a row for each number."""
    entries = np.column_stack([shown.indices, shown.data]).tobytes()
    ends = (16 * shown.indptr.astype(np.int64)).tolist()
    numbers: dict[tuple[int, bytes], int] = {}
    keys = ((row % states, entries[ends[row] : ends[row + 1]]) for row in range(shown.shape[0]))
    number = np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64)
    return number, np.unique(number, return_index=True)[1]
