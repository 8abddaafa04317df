"""The β / V / C estimator of V(m) and Q(m, a), in three forms that give the same numbers.

`recurse` is the paper's recursion, and the definition. `accumulate` keeps the same quantities multiplied by the visit
count K, which needs no division or correction and stays accurate in float32. `block_sums` gets those sums for a
whole block of steps at a cost per step that does not grow with the table.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jaxpomdp import schedules
from jaxpomdp.numerics.indexing import (
    UNCHECKED,
    PerLearner,
    PerMessage,
    PerPair,
    flat_index,
    pair_mask,
    pick,
    sum_along,
)
from jaxpomdp.numerics.sums import CompensatedSum, Sums
from jaxpomdp.protocols import Transition


class Recursion(NamedTuple):
    """The paper's quantities, for messages or for pairs. Start from zeros."""

    trace: Array  # β
    value: Array  # V
    trace_mean: Array  # C
    visits: Array  # K
    mean_reward: PerLearner  # R
    steps: PerLearner


def recurse(old: Recursion, visited: Bool[Array, "..."], reward: PerLearner, discount: ArrayLike) -> Recursion:
    """One step of equations 4, 5, 7 and 8. With χ = visited, K ← K + χ and w = χ / K:

        β ← (1 - w) γ β + w,    C ← (1 - w) C + β,    V ← (1 - w) V + β (r - R) - C (R' - R),

    where R and R' are the mean reward before and after r. In float32 these running means drift after about 10⁶
    steps: use `accumulate` for real runs.
    """
    visits, steps = old.visits + visited, old.steps + 1
    weight = visited / jnp.maximum(visits, 1)
    mean_reward = old.mean_reward + (reward - old.mean_reward) / steps
    trace = (1 - weight) * discount * old.trace + weight
    trace_mean = (1 - weight) * old.trace_mean + trace
    value = (1 - weight) * old.value + trace * (reward - old.mean_reward)
    return Recursion(
        trace, value - trace_mean * (mean_reward - old.mean_reward), trace_mean, visits, mean_reward, steps
    )


class Estimate(NamedTuple):
    """The estimator's state. Rewards enter less `offset`, the first one, so that little cancels in S - R D."""

    trace: PerPair  # B = K β
    sums: Sums  # Compensated.
    offset: PerLearner

    @property
    def visits(self) -> PerPair:
        return self.sums.visits.value

    @property
    def _centred_mean(self) -> PerLearner:
        return self.sums.reward.value / jnp.maximum(self.sums.steps.value, 1)

    @property
    def mean_reward(self) -> PerLearner:
        return self.offset + self._centred_mean

    @property
    def centred_returns(self) -> PerPair:
        """S - R D."""
        return self.sums.returns.value - self._centred_mean * self.sums.weights.value

    @property
    def action_value(self) -> PerPair:
        """Q(m, a), which is 0 for a pair not yet tried."""
        return self.centred_returns / jnp.maximum(self.visits, 1)

    @property
    def message_value(self) -> PerMessage:
        """V(m). A message's sums are those of its pairs added up, since they share a discount."""
        return (sum_along(self.centred_returns, 1) / jnp.maximum(sum_along(self.visits, 1), 1))[:, 0]

    @property
    def advantage(self) -> PerPair:
        """Q(m, a) - V(m), or 0 for a pair not yet tried."""
        return jnp.where(self.visits > 0, self.action_value - self.message_value[:, None], 0)


def init(num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> Estimate:
    table, scalar = CompensatedSum.zeros((num_messages, num_actions, *learners)), CompensatedSum.zeros(learners)
    return Estimate(table.value, Sums(table, table, table, scalar, scalar), scalar.value)


def accumulate(old: Estimate, transition: Transition, discount: ArrayLike | None = None) -> Estimate:
    """Fold in one step: B ← γ B + χ, S ← S + B r, D ← D + B.

    Without `discount`, each message follows the paper's schedule γ = 1 - K(m)^(-1/4).
    """
    chex.assert_shape([transition.message, transition.action, transition.reward], old.offset.shape)
    visited = pair_mask(old.trace, transition.message, transition.action)
    if discount is None:
        discount = schedules.discount(sum_along(old.sums.visits.plus(visited).value, 1))
    offset = jnp.where(old.sums.steps.value == 0, transition.reward, old.offset).astype(old.offset.dtype)
    reward = transition.reward - offset
    trace = (discount * old.trace + visited).astype(old.trace.dtype)
    return Estimate(trace, _plus(old.sums, Sums(trace * reward, trace, visited, reward, 1)), offset)


def _plus(sums: Sums, added: Sums) -> Sums:
    return Sums(*map(CompensatedSum.plus, sums, added))


def block_sums(
    trace: PerPair, block: Transition, discount: ArrayLike, baseline: PerMessage | None = None
) -> tuple[PerPair, Sums]:
    """The trace after a block, and what the block adds to the sums, for a discount that all messages share.

    One backward pass gives G_t = r_t + γ G_{t+1} and L_t = 1 + γ L_{t+1}. Step t adds them to its own pair, and the
    trace carried in earns γ G_1 and γ L_1.

    With a `baseline` V, each reward gets V(m') - V(m) added and each return V(m), so that returns still estimate Q.
    Those terms telescope: r_t gets (1 - γ) V(m'), the pass starts from the last V(m'), and what the trace earns
    loses the first V(m).
    """
    messages, actions, *learners = trace.shape
    chex.assert_shape([block.message, block.action, block.reward], (None, *learners))
    gamma = jnp.broadcast_to(jnp.maximum(jnp.asarray(discount, trace.dtype), 1e-10), learners)  # It is inverted below.
    rewards, zero = block.reward.astype(trace.dtype), jnp.zeros_like(gamma)
    before = after = zero
    if baseline is not None:
        rewards += (1 - gamma) * pick(baseline, block.next_message)
        before, after = pick(baseline, block.message[0]), pick(baseline, block.next_message[-1])

    # A step's row is (γ^(steps left in the block), G, L, 1), so that one scatter of four-wide rows does all the sums.
    # Within a step no two learners collide, so a GPU too adds in a fixed order.
    decay = jnp.stack([gamma, gamma, gamma, zero], axis=-1)
    is_return, constant = np.array([[0, 1, 0, 0], [0, 0, 1, 1]], np.float32)

    def back(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (later, sums), (reward, index) = carry, step
        row = decay * later + constant + is_return * reward[..., None]
        return (row, sums.at[index].add(row, unique_indices=True, **UNCHECKED)), None

    start = jnp.stack([1 / gamma, after, zero, zero], axis=-1), jnp.zeros((trace.size, 4), trace.dtype)
    index = flat_index(block.message * actions + block.action, tuple(learners))
    (first, sums), _ = jax.lax.scan(back, start, (rewards, index), reverse=True)
    fresh, returns, weights, visits = (column.reshape(trace.shape) for column in jnp.unstack(sums, axis=-1))
    carried = gamma * trace
    returns += carried * (first[..., 1] - before)
    added = Sums(
        returns, weights + carried * first[..., 2], visits, block.reward.sum(axis=0), jnp.float32(len(rewards))
    )
    return fresh + carried * first[..., 0], added


def accumulate_block(old: Estimate, block: Transition, discount: ArrayLike | None = None) -> Estimate:
    """Fold in a block of steps. Without `discount`, γ = 1 - t^(-1/4) for the t steps seen by the block's end."""
    steps = old.sums.steps.plus(len(block.reward))
    offset = jnp.where(old.sums.steps.value == 0, block.reward[0], old.offset).astype(old.offset.dtype)
    block = block._replace(reward=block.reward - offset)
    trace, added = block_sums(old.trace, block, schedules.discount(steps.value) if discount is None else discount)
    return Estimate(trace, _plus(old.sums, added), offset)
