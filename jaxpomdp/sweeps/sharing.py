"""What the processes of a distributed run do together: agree on a folder and a plan, and exchange their results."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps.processes import Processes


@contextlib.contextmanager
def shared_claim(
    out: Path | None, identity: dict[str, Any], processes: Processes, check: Callable[[Path], None], **plan: Any
) -> Iterator[None]:
    """The first process holds the folder for all. If it cannot, they all stop."""
    with contextlib.ExitStack() as stack:
        held = False
        try:
            if out is not None and processes.rank == 0:
                stack.enter_context(run_folder.claimed(out, identity, **plan))
                check(out)
            held = True
        finally:
            all_held = processes.gather(np.array(held)).all()
        if not all_held:
            raise ValueError(f"Process 0 could not use {out}; its message says why.")
        yield


def agreed_size(size: int, processes: Processes) -> int:
    """The number of learners in a cohort, from what each process would choose."""
    return int(processes.gather(np.array(size)).min())


def own_cohorts(cohorts: list[slice], processes: Processes) -> list[slice]:
    """Cohorts go to the processes in turn."""
    return cohorts[processes.rank :: processes.size]


def exchange(records: np.ndarray, cohorts: list[slice], processes: Processes) -> None:
    """Fill in the records of the other processes' cohorts, once those are finished."""
    processes.wait_for_all()
    for turn in range(0, len(cohorts) * (processes.size > 1), processes.size):
        spans = cohorts[turn : turn + processes.size]
        own = records[spans[min(processes.rank, len(spans) - 1)]]
        for span, theirs in zip(spans, processes.gather(np.resize(own, cohorts[0].stop)), strict=False):
            records[span] = theirs[: span.stop - span.start]
