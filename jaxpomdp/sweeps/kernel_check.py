"""Before the fused kernel trains anything on a device, it runs one block there, which must be what plain JAX gives.

The block has the model's real tables, with a random policy and a random rule. Plain JAX works it out once, in short
loops that compile quickly, and each device compiles only the launch.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxpomdp import simplex
from jaxpomdp.learners.default import returns
from jaxpomdp.numerics.indexing import PerPair
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment
from jaxpomdp.rollouts import fused, launching, loop
from jaxpomdp.sweeps.plan import Plan

LANES = launching.THREADS + 3  # More than a thread block, and a last one that is not full.
_passed: set[tuple] = set()


class Case(NamedTuple):
    policy: PerPair
    rule: returns.Rule
    key: Words
    step: Words


def random_case(plan: Plan, lanes: int = LANES) -> Case:
    rng, (messages, actions) = np.random.default_rng(0), plan.table

    def numbers(*shape: int) -> np.ndarray:
        return rng.random((*shape, lanes), np.float32)

    def words(low: int, high: int) -> jax.Array:
        return jax.device_put(rng.integers(low, high, lanes, np.uint32))

    policy = (numbers(messages, actions) ** 4 + 1e-3) * plan.task.environment.outline.offered(*plan.table)[..., None]
    tables = numbers(returns.HORIZONS) ** 0.1, numbers(), numbers().round(), numbers(messages), numbers(*plan.table)
    policy, *rule = jax.device_put((policy / policy.sum(axis=1, keepdims=True), *tables))
    step = words(2**32 - 200, 2**32), words(0, 9)  # The count of steps carries into its high word.
    return Case(policy, returns.Rule(*rule), (words(0, 2**32), words(0, 2**32)), step)


@functools.partial(jax.jit, static_argnums=2)
def posed(environment: BlockEnvironment, case: Case, steps: int) -> tuple[fused.Call, tuple, tuple]:
    """The kernel's call; the last state and the steps that it must give exactly; and its sums."""
    world, choose = environment.begin(case.key), simplex.sampler(case.policy)
    moved, block = loop.sample(environment, lambda bits, seen: choose(bits[0], seen), world, case.key, case.step, steps)
    call = fused.call_for(environment.kernel_form(world), case.policy, case.rule, steps, case.key, case.step)
    summed = returns.walked_back(case.rule, block, environment.outline.objective.episodic)
    return call, (environment.kernel_form(moved).state, block[:5]), summed


def mismatch(outputs: tuple, exactly: tuple, summed: tuple) -> str | None:
    """What is wrong with the kernel's outputs, if anything."""

    def close(found: np.ndarray, wanted: np.ndarray) -> bool:
        """Each column has its own scale."""
        scale = np.abs(wanted).max(axis=tuple(range(1, wanted.ndim)), keepdims=True)
        return bool((np.abs(found - wanted) <= 1e-3 * scale).all())

    last, block, (first, columns) = fused.unpacked(outputs, summed[1].shape[2])
    if not all(map(np.array_equal, (*last, *block[:5]), jax.tree.leaves(exactly))):
        return "steps"
    return None if close(first.T, summed[0].T) and close(columns, summed[1]) else "sums"


_launched = jax.jit(fused.launched)


def check(plan: Plan) -> None:
    call, *wanted = jax.device_get(posed(plan.task.environment, random_case(plan), plan.block // plan.options.copies))
    for device in plan.layout.devices:
        if (device, call.sizes) not in _passed:
            launching.ready(device, call.sizes)
            if difference := mismatch(jax.device_get(_launched(jax.device_put(call, device))), *wanted):
                raise ArithmeticError(
                    f"On {device} the fused kernel gives other {difference} than plain JAX. "
                    "Use the layout 'wide', and please report this."
                )
            _passed.add((device, call.sizes))
