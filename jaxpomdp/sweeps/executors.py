"""Running a job's units on a `concurrent.futures.Executor`, which balances them and retries those of a lost worker."""

import functools
import math
import os
import pickle
import uuid
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

import cloudpickle

from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps import memory
from jaxpomdp.sweeps.cohort import compile_programs
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.scoring import scorer_for
from jaxpomdp.sweeps.units import Job, Progress

COHORTS = 32  # By default, so that faster workers can take more.
_caller: int | None = None  # The last process to submit units. A worker that finds another's here was forked from it.


def cohort_size(plan: Plan) -> int:
    tile = plan.layout.tile or 1
    return min(memory.cohort_size(plan, 1), tile * math.ceil(plan.grid.size / COHORTS / tile))


class Submitted:
    """All of a job's units, under way. With a folder, each ends at a checkpoint and is submitted again."""

    def __init__(self, job: Job, executor: Executor) -> None:
        global _caller
        _caller, self._executor = os.getpid(), executor
        out = job.out and job.out.resolve()
        self._seconds = math.inf if out is None else job.plan.options.checkpoint_seconds
        # A plan holds traced programs, so each worker makes its own.
        self._job = cloudpickle.dumps((job.plan.request, out, job.identity, job.size))
        self._running = set(map(self._submit, job.firsts))

    def _submit(self, first: int) -> Future:
        return self._executor.submit(_work, self._job, first, self._seconds, uuid.uuid4().hex)

    def __iter__(self) -> Iterator[Progress]:
        while self._running:
            done, self._running = wait(self._running, return_when=FIRST_COMPLETED)
            for progress in (future.result() for future in done):
                if progress.records is None:
                    self._running.add(self._submit(progress.first))
                yield progress

    def close(self) -> None:
        for future in self._running:
            future.cancel()


@functools.lru_cache(maxsize=1)
def _ready(pickled: bytes) -> Job:
    request, out, identity, size = pickle.loads(pickled)
    if out is not None and not (out / run_folder.MANIFEST).exists():
        raise ValueError(f"A worker cannot see {out}. Use a folder that all machines share.")
    plan = request.plan()
    compile_programs(plan, memory.tile_width(plan, size))
    return Job(plan, scorer_for(plan.task), out, identity, size)


def _work(pickled: bytes, first: int, seconds: float, _: str) -> Progress:
    """The last argument is new each time, or Dask would answer a repeated call with its earlier result."""
    if _caller not in (None, os.getpid()):
        raise ValueError(
            "JAX hangs in a forked process. Make the pool with mp_context=multiprocessing.get_context('spawn')."
        )
    return _ready(pickled).work(first, seconds=seconds)
