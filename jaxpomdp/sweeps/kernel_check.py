"""Before the fused kernel trains anything on a device, it runs one block there beside the layout "wide"."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.numerics import xla
from jaxpomdp.protocols import BlockEnvironment
from jaxpomdp.rollouts import fused, launching, loop
from jaxpomdp.sweeps.grid import Setup
from jaxpomdp.sweeps.plan import Plan

WARM_UP = 3  # Blocks, after which the policy, the baseline and the rest differ from entry to entry.
CHECKED_LANES = 4096
_passed: set[tuple] = set()


def warmed_up(environment: BlockEnvironment, own: Setup) -> tuple[Any, ...]:
    """The arguments of `fused.sampled` after the learner."""
    with xla.tracing_for("wide"):
        run = loop.begin(environment, own.learner, (jnp.uint32(1), jnp.uint32(2)), own.index)
        run = loop.as_lanes(loop.advance(environment, own.learner, run, WARM_UP))
    step = tuple(jnp.resize(word, run.key[0].shape) for word in run.step)
    return run.environment, run.learner, run.key, step


def both_ways(environment: BlockEnvironment, own: Setup) -> tuple[tuple, tuple]:
    """For each layout: the environment's state and the steps, which must be equal, and the sums."""
    learner: Any = own.learner
    world, state, key, step = warmed_up(environment, own)
    with xla.tracing_for("wide"):
        size = learner.block_size(environment.num_messages, environment.num_actions)
        moved, steps = loop.sample(environment, learner.actor(state), world, key, step, size)
        wide = (moved, steps[:5]), learner.block_sums(state, steps)
    moved, steps, summed = fused.sampled(environment, learner, world, state, key, step)
    return wide, ((moved, steps[:5]), learner.block_sums(state, steps, summed))


def _setup(plan: Plan, learners: int) -> Setup:
    return plan.grid.at(np.arange(learners) % plan.grid.size)


def sizes_of(plan: Plan, learners: int) -> launching.Sizes:
    """What the kernel is compiled for, with so many learners on a device."""
    environment, own, found = plan.task.environment, _setup(plan, learners), []

    def note() -> None:
        world, *rest = warmed_up(environment, own)
        found.append(fused.call_for(environment.kernel_form(world), own.learner, *rest).sizes)

    jax.eval_shape(note)
    return found[0]


def check(plan: Plan, width: int) -> None:
    """It takes the real tables, and few enough learners for the wide layout's greater needs."""
    learners = width // len(plan.layout.devices)
    few = min(learners, max(1, CHECKED_LANES // plan.options.copies))
    environment, own, sizes = plan.task.environment, _setup(plan, few), sizes_of(plan, learners)
    for device in plan.layout.devices:
        if (device, sizes) not in _passed:
            launching.ready(device, sizes)
            wide, kernel = jax.device_get(_both_ways(*jax.device_put((environment, own), device)))
            if difference := mismatch(wide, kernel):
                raise ArithmeticError(
                    f"On {device} the fused kernel gives other {difference} than the layout 'wide'. "
                    "Use that layout, and please report this."
                )
            _passed.add((device, sizes))


_both_ways = jax.jit(both_ways)


def mismatch(wide: tuple, kernel: tuple) -> str | None:
    def close(first: np.ndarray, second: np.ndarray) -> bool:
        return np.allclose(first, second, rtol=1e-3, atol=1e-3 * np.abs(first).mean() + 1e-5 * np.abs(first).max())

    if not jax.tree.all(jax.tree.map(np.array_equal, wide[0], kernel[0])):
        return "steps"
    return None if jax.tree.all(jax.tree.map(close, wide[1], kernel[1])) else "sums"
