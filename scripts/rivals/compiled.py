"""Our own algorithms as scalar Numba loops, one learner at a time on every core, written to be fast.

They use the library's alias tables and the SplitMix64 generator, and allocate nothing inside a block.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numba
import numpy as np

import jaxpomdp
from jaxpomdp.envs.tabular import TabularState, sampler
from jaxpomdp.learners.default.returns import HORIZONS
from jaxpomdp.objectives import AVERAGE

parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)
inlined = numba.njit(fastmath=True, error_model="numpy", inline="always")
U, F = np.uint64, np.float32
Array = np.ndarray


class Tables(NamedTuple):
    slots: Array  # [slot]: cell, onward handle, message.
    reward: Array
    start: int
    messages: int
    actions: int


def tables(model: jaxpomdp.Model) -> Tables:
    ours = sampler(model, AVERAGE)
    if ours.second is not None:
        raise ValueError("The compiled loops take only models that have one joint alias table.")
    message = ours.observe(TabularState(jnp.arange(len(ours.cells)), None))
    slots = np.column_stack([ours.cells, ours.onward, message, message]).astype(np.uint32)
    return Tables(slots, np.array(ours.reward), int(ours.start), model.num_messages, model.num_actions)


@inlined
def _bits(counter: np.uint64) -> np.uint64:
    mixed = counter * U(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> U(30))) * U(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> U(27))) * U(0x94D049BB133111EB)
    return mixed ^ (mixed >> U(31))


@inlined
def _uniform(bits: np.uint64) -> np.float32:
    return F(np.int32(bits >> U(40))) * F(2.0**-24)


@inlined
def _draw(slots: Array, handle: np.uint64, action: np.uint64, bits: np.uint64) -> np.uint64:
    width = handle & U(31)
    first, mask, bits = (handle >> U(5)) + (action << width), (U(1) << width) - U(1), bits & U(0xFFFFFFFF)
    cell = U(slots[first + (bits & mask), 0])
    keep = U(0) - U((bits | mask) < (cell & ~mask))  # Branch-free: the branch could not be predicted.
    return first + ((cell ^ ((bits ^ cell) & keep)) & mask)


@inlined
def _project(row: Array, weights: Array, floor: np.float32) -> None:
    size = len(row)
    mass, level = F(1) - F(size) * floor, F(-1e30)
    while True:
        total, weight = -mass, F(0)
        for a in range(size):
            kept = F(row[a] - floor >= level * weights[a])
            total, weight = total + kept * (row[a] - floor), weight + kept * weights[a]
        if weight == 0 or total / weight <= level:
            break
        level = total / weight
    for a in range(size):
        row[a] = max(row[a] - level * weights[a], floor)


@parallel
def online(model: Tables, learners: int, steps: int, step_size: float) -> Array:
    """A row's sums are brought up to date only when its message comes, so a step costs messages + actions."""
    slots, rewards, start, messages, actions = model
    policies = np.full((learners, messages, actions), 1 / actions, F)
    for learner in numba.prange(learners):
        policy, ones, counter = policies[learner], np.ones(actions, F), U(learner) << U(40)
        trace, returns, weights, visits = np.zeros((4, messages, actions))
        decay, owed_returns, owed_weights, discount, seen = np.zeros((5, messages))
        slot, total = _draw(slots, U(start), U(0), _bits(counter)), 0.0
        for step in range(1, steps + 1):
            bits, m = _bits(counter + U(step)), slots[slot, 2]
            chance, edge, action = _uniform(bits), F(0), U(0)
            for a in range(actions - 1):
                edge += policy[m, a]
                action += U(chance >= edge)
            slot = _draw(slots, U(slots[slot, 1]), action, bits)
            reward = rewards[slot]
            total += reward
            seen[m] += 1
            discount[m] = 1 - 1 / np.sqrt(np.sqrt(F(seen[m])))
            visits[m, action] += 1
            for a in range(actions):
                old = trace[m, a]
                trace[m, a] = new = old * decay[m] * discount[m] + (U(a) == action)
                returns[m, a] += old * owed_returns[m] + new * reward
                weights[m, a] += old * owed_weights[m] + new
                policy[m, a] += step_size * (returns[m, a] - total / step * weights[m, a]) / max(visits[m, a], 1)
            for other in range(messages):
                decay[other] = decay[other] * discount[other] * (decay[other] > 1e-100)
                owed_returns[other] += decay[other] * reward
                owed_weights[other] += decay[other]
            decay[m], owed_returns[m], owed_weights[m] = 1, 0, 0
            _project(policy[m], ones, F(0))
    return policies


@parallel
def default_steps(model: Tables, learners: int, steps: int, block: int) -> Array:
    """The default's work per step, under the uniform policy: sampling, and the backward pass for five horizons.

    It leaves out the update after each block, so a whole learner written this way would be slower.
    """
    slots, rewards, start, messages, actions = model
    totals = np.zeros((learners, messages * actions, HORIZONS + 3), F)
    for learner in numba.prange(learners):
        sums, counter = totals[learner], U(learner) << U(40)
        edges = (np.arange(messages * actions) % actions + 1).astype(np.uint32) * np.uint32(2**24 // actions)
        baseline, passes = np.zeros(messages, F), np.ones(messages * actions, F)
        decay, later = (1 - 0.3 ** np.arange(HORIZONS)).astype(F), np.zeros(HORIZONS, F)
        pairs, trail = np.zeros(block, np.uint32), np.zeros(block, np.uint32)
        slot = _draw(slots, U(start), U(0), _bits(counter - U(1)))
        for _ in range(steps // block):
            for step in range(block):
                bits, row, action = _bits(counter + U(step)), U(slots[slot, 2]) * U(actions), U(0)
                for a in range(actions - 1):
                    action += U(np.uint32(bits >> U(40)) >= edges[row + U(a)])
                slot = _draw(slots, U(slots[slot, 1]), action, bits)
                pairs[step], trail[step] = row + action, slot
            counter, share, later[:] = counter + U(block), F(1), 0
            for step in range(block - 1, -1, -1):
                pair, reward, ahead = pairs[step], rewards[trail[step]], baseline[slots[trail[step], 2]]
                for h in range(HORIZONS):
                    tail = ahead + decay[h] * (later[h] - ahead)
                    sums[pair, h] += tail
                    later[h] = tail + reward * passes[pair]
                sums[pair, HORIZONS] += share
                sums[pair, HORIZONS + 1] += reward
                sums[pair, HORIZONS + 2] += F(1)
                share *= decay[-1]
    return totals
