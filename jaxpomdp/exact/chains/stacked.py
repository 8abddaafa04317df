"""The values and gradients of policies on many small chains at once, in JAX and in float64.

Chains are padded to a few sizes, and each call has a fixed number of chains and policies, in its last two axes. So one
program serves any stack, and a member's bits do not depend on the others.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpomdp.exact.chains.chain import RESTARTED, Chain
from jaxpomdp.exact.chains.outcomes import Outcome, Slope, Sums
from jaxpomdp.exact.solvers.exchange import arrivals
from jaxpomdp.numerics.xla import cpu_options

SIZES = (4, 8, 12, 16, 24, 32, 48)  # Nodes of a padded chain. Larger chains are as fast one by one.
MOST_PAIRS, MOST_STEPS = 1024, 1024  # The most pairs of message and action, and the longest time limit.
WIDTH = 16  # Policies for each chain in a call.
BLOCK_ENTRIES, DEVICE_BLOCK_ENTRIES = (
    2**16,
    2**22,
)  # Matrix entries in one call: few enough for a core's cache, or enough to fill a GPU.
SLAB_ENTRIES = 2**22  # The most entries in the tables of one `Stack`.
LEAK = 1e-8  # Gradients of the average are those of a chain that restarts with this chance, which then cannot split.

Tables = Float[np.ndarray, "members policies messages actions"]
Lanes = Float[Array, "messages actions policies members"]
PerNode = Float[Array, "nodes policies members"]


class Shape(NamedTuple):
    """The sizes that fix a compiled program. Chains with the same shape can share a `Stack`."""

    nodes: int
    messages: int
    actions: int
    steps: int  # A power of two that is at least the time limit, or 0.
    episodic: bool
    restarted: bool


class Block(NamedTuple):
    """The dense tables of several chains, without the node for the end. Padding nodes are never entered."""

    moves: Float[Array, "nodes actions nodes+1 members"]  # The last column is the chance of ending.
    shown: Float[Array, "nodes messages members"]
    reward: Float[Array, "nodes actions members"]
    terminates: Float[Array, "nodes actions members"]
    start: Float[Array, "nodes members"]
    offered: Bool[Array, "messages actions members"]
    time_limit: Int[Array, " members"]


def shape_of(chain: Chain) -> Shape | None:
    """None if the chain is too large."""
    nodes, limit, episodic = chain.size - chain.objective.episodic, chain.time_limit or 0, chain.objective.episodic
    if nodes > SIZES[-1] or chain.offered.size > MOST_PAIRS or limit > MOST_STEPS:
        return None
    size, steps = next(size for size in SIZES if size >= nodes), limit and 1 << (limit - 1).bit_length()
    return Shape(size, *chain.offered.shape, steps, episodic, chain.objective == RESTARTED)  # type: ignore[call-arg]


def stacks_of(chains: Sequence[Chain | None]) -> Iterator[tuple[list[int], "Stack"]]:
    """Sort the chains that are small enough into stacks. Each comes with its members' places among the chains."""
    groups = defaultdict(list)
    for place, chain in enumerate(chains):
        if chain and (shape := shape_of(chain)):
            groups[shape].append((place, chain))
    for shape, group in groups.items():
        most = max(1, SLAB_ENTRIES // (shape.nodes**2 * shape.actions + 64 * WIDTH * shape.messages * shape.actions))
        most = -(-most // (block := _block_size(shape))) * block
        for begin in range(0, len(group), most):
            places, members = zip(*group[begin : begin + most], strict=True)
            yield list(places), Stack(members, shape)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """Override the caller's JAX settings. The arrays are concrete, so this computes at once, even under `jit`."""
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _block_size(shape: Shape) -> int:
    entries = BLOCK_ENTRIES if jax.default_backend() == "cpu" else DEVICE_BLOCK_ENTRIES
    each = WIDTH * max(shape.nodes**2, shape.messages * shape.actions, shape.nodes * shape.steps // 16)
    return int(np.clip(2 ** np.round(np.log2(entries / each)), 8, entries // 1024))


class Stack:
    """Chains of one shape. `tables` has their arrays on the host, with the members first."""

    def __init__(self, chains: Sequence[Chain], shape: Shape) -> None:
        self.chains, self.shape = chains, shape
        count, nodes, first = len(chains), shape.nodes, int(shape.episodic)
        moves, shown = np.zeros((count, nodes, shape.actions, nodes + 1)), np.zeros((count, nodes, shape.messages))
        (reward, terminates), start = np.zeros((2, count, nodes, shape.actions)), np.zeros((count, nodes))
        for member, chain in enumerate(chains):
            dense, size = chain.moves.toarray().reshape(chain.size, shape.actions, -1)[first:], chain.size - first
            moves[member, :size, :, :size], moves[member, :size, :, -1] = dense[..., first:], dense[..., 0] * first
            shown[member, :size], start[member, :size] = chain.shown.toarray()[first:], chain.start[first:]
            reward[member, :size], terminates[member, :size] = chain.reward[first:], chain.terminates[first:]
        offered, limits = np.array([chain.offered for chain in chains]), [chain.time_limit or 0 for chain in chains]
        self.tables: Any = Block._make([moves, shown, reward, terminates, start, offered, np.array(limits)])
        self._must_end = np.array([chain.must_end for chain in chains])

    def run(self, program: Callable, members: np.ndarray, policies: Tables, *arguments: Any) -> np.ndarray:
        """program(shape, block, lanes, *arguments) for all of these members' policies.

        Args:
            program: made by `compiled`. It gives one array [..., policies, members].
            members: which of them, one at least.
            policies: [member, policy, message, action].
            arguments: the same for each call.

        Returns:
            [member, policy, ...].
        """
        size, count, rows = _block_size(self.shape), policies.shape[1], []
        with _own_settings():
            for begin in range(0, len(members), size):
                chosen = np.arange(begin, begin + size).clip(max=len(members) - 1)
                block = Block(*jax.device_put([np.moveaxis(table[members[chosen]], 0, -1) for table in self.tables]))
                columns = np.arange(-(-count // WIDTH) * WIDTH).clip(max=count - 1).reshape(-1, WIDTH)
                lanes = (
                    policies[chosen[:, None], column].transpose(2, 3, 1, 0).astype(float, "C") for column in columns
                )
                rows.append([program(self.shape, block, some, *arguments) for some in lanes])
            found = np.concatenate([np.concatenate(row, axis=-2) for row in rows], axis=-1)
        return np.moveaxis(found, (-1, -2), (0, 1))[: len(members), :count]

    def outcomes(self, policies: Tables, members: np.ndarray | None = None) -> Outcome:
        """The outcomes of policies [member, policy, message, action], for all members or for the given ones."""
        members = np.arange(len(self.chains)) if members is None else members
        found = self.run(_sums, members, policies)
        sums = Sums._make([*np.moveaxis(found[..., :7], -1, 0), found[..., 7:]])
        return sums.outcome(self.chains[0].objective, self._must_end[members, None])


compiled = functools.partial(jax.jit, static_argnums=0, compiler_options=cpu_options("tiles"))


def _under(block: Block, policies: Lanes) -> tuple[Float[Array, "nodes actions policies members"], Array]:
    """P(action | node), and the matrices. A GPU or a CPU multiplies such small tables faster entry by entry."""
    weights = (block.shown[:, :, None, None] * policies).sum(axis=1)
    return weights, (weights[:, :, None] * block.moves[:, :, :, None]).sum(axis=1)


def _mixed(weights: Array, table: Float[Array, "nodes actions members"]) -> PerNode:
    return (weights * table[:, :, None]).sum(axis=1)


def _pushed(here: PerNode, matrices: Array) -> PerNode:
    return (here[:, None] * matrices[:, : len(here)]).sum(axis=0)


def _steps(block: Block, matrices: Array, start: PerNode, count: int) -> Float[Array, "steps nodes policies members"]:
    """The chance of each node at each step before the time limit."""

    def step(here: PerNode, number: Array) -> tuple[PerNode, PerNode]:
        return _pushed(here, matrices), here * (number < block.time_limit)

    return jax.lax.scan(step, start, jnp.arange(count))[1]


@compiled
def _sums(shape: Shape, block: Block, policies: Lanes) -> Float[Array, "7+messages policies members"]:
    """The fields of `Sums`."""
    weights, matrices = _under(block, policies)
    start = jnp.broadcast_to(block.start[:, None], weights[:, 0].shape)
    if shape.steps:
        visits, occupancy = _steps(block, matrices, start, shape.steps).sum(axis=0), jnp.zeros_like(start)
    else:
        table, is_root = arrivals(matrices)
        entered = start + _pushed(start * ~is_root, table)
        returns = entered * is_root / (1 + (table * ~is_root).sum(axis=1))
        visits, occupancy = entered * ~is_root, returns + _pushed(returns, table) * ~is_root
    paid = jnp.stack([block.reward, jnp.abs(block.reward), jnp.ones_like(block.reward), block.terminates])
    per_step = (weights * paid[:, :, :, None]).sum(axis=2)
    shown = (block.shown[:, :, None] * (occupancy + visits * shape.episodic)[:, None]).sum(axis=0)
    return jnp.concatenate([(occupancy * per_step[:3]).sum(axis=1), (visits * per_step).sum(axis=1), shown])


def slopes(shape: Shape, block: Block, policies: Lanes) -> Slope:
    """As `outcomes.slopes`, good enough to search by, and with the policies and members last in each array."""
    weights, matrices = _under(block, policies)
    start, paid = jnp.broadcast_to(block.start[:, None], weights[:, 0].shape), block.reward[:, :, None]
    reward, size = _mixed(weights, block.reward), _mixed(weights, jnp.abs(block.reward))

    def qualities(to_come: PerNode) -> Array:
        return paid + (block.moves[:, :, :-1, None] * to_come).sum(axis=2)

    if shape.steps:

        def step(later: tuple, now: tuple) -> tuple[tuple, None]:
            quality = qualities(later[0])
            return (
                (weights * quality).sum(axis=1) * (now[1] < block.time_limit),
                later[1] + now[0][:, None] * quality,
            ), None

        steps, nothing = _steps(block, matrices, start, shape.steps), (jnp.zeros_like(start), jnp.zeros_like(weights))
        visits, weighed = (
            steps.sum(axis=0),
            jax.lax.scan(step, nothing, (steps, jnp.arange(shape.steps)), reverse=True)[0][1],
        )
    else:
        table, is_root = arrivals(
            matrices + (not shape.episodic) * LEAK * (jnp.arange(shape.nodes + 1) == shape.nodes)[:, None, None]
        )
        visits = (start + _pushed(start * ~is_root, table)) * ~is_root
        relative = reward * ~is_root
        if not shape.episodic:
            visits = visits / visits.sum(axis=0)
            relative = reward - (visits * reward).sum(axis=0)
        weighed = visits[:, None] * qualities(relative + (table * relative).sum(axis=1))
    gradient = (block.shown[:, :, None, None] * weighed[:, None]).sum(axis=0)
    gradient = (gradient - (policies * gradient).sum(axis=1, keepdims=True)) * block.offered[:, :, None]
    by_message = (block.shown[:, :, None] * visits[:, None]).sum(axis=0)[:, None]
    return Slope((visits * reward).sum(axis=0), (visits * size).sum(axis=0), gradient, by_message)  # type: ignore[arg-type]
