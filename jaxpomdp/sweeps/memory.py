"""How many learners fit in memory at once."""

import math
from pathlib import Path

import jax
import psutil

from jaxpomdp.numerics.jackknife import STRETCHES
from jaxpomdp.rollouts import assessment
from jaxpomdp.sweeps.plan import Plan

COHORT_BYTES = 2**29
COHORT_TILES = 64


def host_memory() -> int:
    """Bytes available, within a container's limit if there is one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else ""
    available = psutil.virtual_memory().available
    return min(available, int(stated)) if stated.isdigit() else available


def cohort_size(plan: Plan, processes: int) -> int:
    """How many learners to run at a time, or an error if the request cannot fit."""
    layout, learners = plan.layout, plan.grid.size
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(plan.like))
    test = 4 * math.prod(plan.table) * 6 * STRETCHES * (plan.test_blocks > 0)
    # Each learner takes `kept` bytes in the result, `held` while its cohort runs, and `working` more during a call.
    kept = plan.record.itemsize
    held, working = 2 * state + 2 * kept, max(3 * state, test) + 64 * max(plan.block, assessment.BLOCK)
    share = math.ceil(learners / processes)
    if layout.tile is None:
        device_memory = (layout.devices[0].memory_stats() or {}).get("bytes_limit", 4 * COHORT_BYTES)
        size = min(share, len(layout.devices) * max(1, device_memory // 2 // (held + working)))
        running = size * held
    else:
        width = layout.width(learners)
        calls = min(max(COHORT_TILES, 4 * layout.threads), max(layout.threads, COHORT_BYTES // (held * width)))
        calls = min(calls, math.ceil(share / width))
        size = calls * width
        running = size * held + min(calls, layout.threads) * width * working
    needed, available = learners * kept + running, host_memory()
    if needed > available:
        raise ValueError(
            f"This sweep needs about {needed / 1e9:,.1f} GB ({learners * kept / 1e9:,.1f} GB for the results of its "
            f"{learners:,} learners), and {available / 1e9:,.1f} GB are free. Use fewer seeds or grid points."
        )
    return size
