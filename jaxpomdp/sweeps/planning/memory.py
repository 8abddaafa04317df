"""How many learners fit in memory at once."""

import math
from typing import NamedTuple

import jax

from jaxpomdp.numerics.jackknife import SEGMENTS
from jaxpomdp.rollouts import measuring
from jaxpomdp.sweeps.planning.layout import has_accelerator
from jaxpomdp.sweeps.planning.machine import host_memory
from jaxpomdp.sweeps.planning.plan import Plan

COHORT_BYTES = 2**29
COHORT_TILES = 16
OVERHEAD = 2**29  # For compiling, and for what is scored a batch at a time.


class Footprint(NamedTuple):
    """The bytes that each learner takes."""

    kept: int  # In the result.
    held: int  # While its cohort runs.
    working: int  # More, during a call.


def footprint(plan: Plan) -> Footprint:
    state, entries = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(plan.like)), math.prod(plan.table)
    # Compiled for the CPU, a GPU's layout fuses less, and keeps more of a block's arrays.
    per_step = 64 if plan.layout.name == "tiles" else 200 if has_accelerator(plan.layout) else 480
    if plan.handed_in.actor is not None:  # A network keeps its observations, and what its gradient needs of each layer.
        per_step = 8192 + 32 * sum(leaf.size for leaf in jax.tree.leaves(plan.task.environment.outline.example()))
    training = 2 * state + 100 * entries * plan.copies + per_step * plan.block
    starts = 1 if plan.layout.tile else measuring.STARTS
    testing = (4 * 8 * SEGMENTS * entries + min(per_step, 480) * measuring.BLOCK * starts) * (plan.test_units > 0)
    return Footprint(plan.record.itemsize, 2 * state + 2 * plan.record.itemsize, max(training, testing))


def cohort_size(plan: Plan, processes: int) -> int:
    """How many learners to run at a time."""
    layout, share, (_, held, working) = plan.layout, math.ceil(plan.grid.size / processes), footprint(plan)
    if layout.tile is None:
        device_memory = (layout.devices[0].memory_stats() or {}).get("bytes_limit", 4 * COHORT_BYTES)
        fitting = len(layout.devices) * max(1, device_memory // 2 // (held + working))
        return min(share, fitting, max(1, host_memory() // 4 // held))
    width = layout.tile * len(layout.devices)
    calls = min(max(COHORT_TILES, 4 * layout.threads), max(layout.threads, COHORT_BYTES // (held * width)))
    return width * min(calls, math.ceil(share / width))


def tile_width(plan: Plan, cohort: int) -> int:
    """Learners per call."""
    layout = plan.layout
    if layout.tile is not None:
        return layout.tile * len(layout.devices)
    learners = min(cohort, plan.grid.size)
    calls = math.ceil(learners / cohort_size(plan, 1))  # Several only where a stored run was begun elsewhere.
    return len(layout.devices) * math.ceil(learners / calls / len(layout.devices))


def needed(plan: Plan, cohort: int, searching: int = 0) -> int:
    """The most bytes of the host's memory that the sweep adds to the process. The search takes `searching`."""
    (kept, held, working), width, learners = footprint(plan), tile_width(plan, cohort), plan.grid.size
    calls = math.ceil(min(cohort, learners) / width)
    busy = min(calls, plan.layout.threads) * width * (plan.layout.devices[0].platform == "cpu")
    assessing = 4 * 16 * SEGMENTS * math.prod(plan.table) * plan.layout.threads * (plan.test_units > 0)
    return learners * kept + max(calls * width * held + busy * working + assessing, searching) + OVERHEAD


def check_fits(plan: Plan, cohort: int, searching: int = 0) -> None:
    if (wanted := needed(plan, cohort, searching)) > (free := host_memory()):
        learners = plan.grid.size
        raise ValueError(
            f"This sweep needs about {wanted / 1e9:,.1f} GB ({learners * plan.record.itemsize / 1e9:,.1f} GB for the "
            f"results of its {learners:,} learners), and {free / 1e9:,.1f} GB are free. Use fewer seeds or grid points."
        )
