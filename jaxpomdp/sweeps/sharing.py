"""What the processes of a distributed run do together: agree on a folder and a plan, and exchange their results."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps.processes import Processes

FOLDER_SECONDS = 70.0  # NFS may remember for a minute that a file was not there: acdirmax in nfs(5).
EXCHANGE_BYTES = 2**25  # Under way at once, from all processes together.


@contextlib.contextmanager
def shared_claim(
    out: Path | None, identity: dict[str, Any], processes: Processes, check: Callable[[Path], None], **plan: Any
) -> Iterator[None]:
    """The first process holds the folder for all, until all have finished or saved. If it cannot, they all stop."""
    with contextlib.ExitStack() as stack, processes.together():
        check_same(processes, out=out is not None)
        _check_alike(identity, processes, run_folder.differences)
        with _refused_together(processes):
            if out is not None and processes.rank == 0:
                stack.enter_context(run_folder.claimed(out, identity, **plan))
                check(out)
        if out is None:
            yield
            return
        with _refused_together(processes):
            _wait_to_see(out, processes)
        try:
            yield
        except BaseException as error:
            # A launcher may kill them all as soon as one exits.
            processes.stop(error)
            processes.wait_until_stopped()
            raise


def check_same(processes: Processes, **asked: Any) -> None:
    """Refuse a run whose processes differ in any of these options."""
    _check_alike(asked, processes, lambda first, own: (f"{name} differs" for name in first if first[name] != own[name]))


def _check_alike(own: dict[str, Any], processes: Processes, differences: Callable[[Any, Any], Iterator[str]]) -> None:
    if processes.size == 1:
        return
    texts = processes.share("request", json.dumps(own).encode())
    for rank, text in enumerate(texts):
        if text != texts[0] and (found := next(differences(json.loads(texts[0]), json.loads(text)), None)):
            raise ValueError(
                f"Process 0 was asked for another run than process {rank} ({found}). Give all the same command."
            )


@contextlib.contextmanager
def _refused_together(processes: Processes) -> Iterator[None]:
    """A ValueError in one process is one in all, so that a script which catches it takes the same turn in each."""
    try:
        yield
    except ValueError as error:
        with contextlib.suppress(ConnectionError):
            processes.share("folder", f"Process {processes.rank}: {error}".encode(errors="replace"))
        raise
    if refusal := next(filter(None, processes.share("folder")), None):
        raise ValueError(refusal.decode())


def _wait_to_see(out: Path, processes: Processes) -> None:
    deadline = time.monotonic() + FOLDER_SECONDS
    while not (out / run_folder.MANIFEST).exists():
        if time.monotonic() > deadline:
            raise ValueError(f"{out} is not the folder that process 0 writes to. Use one that all machines share.")
        processes.keep_in_touch()
        time.sleep(0.1)


def agreed_size(size: int, processes: Processes) -> int:
    """The number of learners in a cohort, from what each process would choose for its own cores and devices."""
    return int(processes.gather(np.array(size, np.int64)).min())


def own_cohorts(cohorts: list[slice], processes: Processes) -> list[slice]:
    """Cohorts go to the processes in turn."""
    return cohorts[processes.rank :: processes.size]


def exchange(records: np.ndarray, cohorts: list[slice], processes: Processes) -> None:
    """Fill in the records of the other processes' cohorts, once those are finished."""
    if processes.size == 1:
        return
    processes.share("trained")  # Nothing large is sent to a process that may not be reading.
    step = max(1, EXCHANGE_BYTES // processes.size // records.itemsize)
    for turn in range(0, len(cohorts), processes.size):
        theirs = [records[span] for span in cohorts[turn : turn + processes.size]]
        for start in range(0, len(theirs[0]), step):
            parts = [own[start : start + step] for own in theirs]
            body = parts[processes.rank].tobytes() if processes.rank < len(parts) else b""
            for part, sent in zip(parts, processes.share("records", body), strict=False):
                part[:] = np.frombuffer(sent, records.dtype)
