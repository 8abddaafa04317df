"""Running `train` as one of several processes, which srun, mpirun or the user has started."""

import contextlib
import json
import os
import re
import socket
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from jaxpomdp.cli.signals import ignore_signals
from jaxpomdp.sweeps.links import Address, parse_address
from jaxpomdp.sweeps.processes import Processes, join

PORTS = range(61440, 65536)  # As JAX's: above those that Linux gives to outgoing connections.
LOOPBACK = "127.0.0.1"


class Launch(NamedTuple):
    """What a launcher tells each of its processes."""

    size: int
    rank: int
    host: str | None  # Where process 0 should be, if that can be told.
    job: str  # What sets this launch apart from others.


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    """Run the block in all processes. Only process 0 goes on after it, to give the result."""
    launch = find_launch(os.environ)
    size = processes or (launch and launch.size)
    rank = process_id if process_id is not None or launch is None else launch.rank
    if size is None or rank is None:
        raise ValueError(
            "Neither srun nor Open MPI's mpirun started this process. "
            "Use one of them, or give --coordinator, --processes and --process-id."
        )
    try:
        address, listen_on = meeting_place(coordinator, launch, rank, os.environ)
        join(address, size, rank, listen_on)
        with Processes().together():
            _choose_gpus(Processes(), launched=launch is not None)
            yield
    except BaseException:
        ignore_signals()  # A launcher signals the rest once one has exited, and this one has its last line already.
        raise
    if rank > 0:
        raise SystemExit(0)


def find_launch(env: Mapping[str, str]) -> Launch | None:
    # Open MPI comes first: within a SLURM job its processes inherit SLURM's variables, which are not about them.
    if "OMPI_COMM_WORLD_RANK" in env and "OMPI_COMM_WORLD_SIZE" in env:
        # Both name mpirun's machine. Up to version 4: "1531576320.0;tcp://10.96.0.1,10.148.0.1:34911".
        # From version 5: "prterun-node0-4711@1" (plm_base_jobid.c in PRRTE).
        job = env.get("OMPI_MCA_orte_hnp_uri") or env.get("PMIX_NAMESPACE", "")
        found = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)|^[^-]+-(.+)-\d+@\d+$", job)
        host = found and next(filter(None, found.groups()))
        size, rank = env["OMPI_COMM_WORLD_SIZE"], env["OMPI_COMM_WORLD_RANK"]
        return Launch(int(size), int(rank), LOOPBACK if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == size else host, job)
    # A batch script has all but the first of these.
    if all(name in env for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_PROCID")):
        nodes = env["SLURM_STEP_NODELIST"]
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # Of "rack[1-2]-n[01,07-15],other".
        job = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID')}"
        return Launch(int(env["SLURM_NTASKS"]), int(env["SLURM_PROCID"]), LOOPBACK if first == nodes else first, job)
    return None


def meeting_place(
    coordinator: str | None, launch: Launch | None, rank: int, env: Mapping[str, str]
) -> tuple[Address, Address]:
    """Where to call process 0, and where it listens. The variables mean what they mean to JAX."""
    if coordinator:
        return parse_address(coordinator), parse_address(coordinator)
    if named := env.get("JAX_COORDINATOR_ADDRESS"):
        address = listen_on = parse_address(named)
    elif launch is None or launch.host is None or (rank == 0 and not _is_this_machine(launch.host)):
        raise ValueError(
            "The address of process 0 cannot be told from how it was started. "
            "Add --coordinator HOST:PORT, with its machine's name and a free port."
        )
    else:
        port = env.get("JAX_COORDINATOR_PORT") or PORTS[zlib.crc32(launch.job.encode()) % len(PORTS)]
        address = parse_address(f"{launch.host}:{port}")
        # To a machine itself its name may mean a loopback address, as on Debian.
        listen_on = address if launch.host == LOOPBACK else ("", address[1])
    return address, parse_address(bound) if (bound := env.get("JAX_COORDINATOR_BIND_ADDRESS")) else listen_on


def _is_this_machine(host: str) -> bool:
    with contextlib.suppress(OSError):
        for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return True
    return False


def _choose_gpus(processes: Processes, *, launched: bool) -> None:
    """It must come before JAX starts a back end."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    views = processes.share("machine", json.dumps([socket.gethostname(), visible]).encode())
    rivals = [rank for rank, view in enumerate(views) if view == views[processes.rank]]
    # With --gpus-per-task, SLURM may show each task its own GPUs under the same numbers.
    shared = launched and len(rivals) > 1 and "SLURM_GPUS_PER_TASK" not in os.environ
    chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS")
    if not chosen and shared:
        chosen = ",".join(map(str, own_gpus(visible, rivals.index(processes.rank), len(rivals))))
    if chosen:
        for platform in "cuda", "rocm":
            jax.config.update(f"jax_{platform}_visible_devices", chosen)


def own_gpus(visible: str | None, place: int, rivals: int) -> list[int]:
    """A process's share of the GPUs that it sees with others. If they are not listed, one each, as JAX does."""
    count = len(visible.split(",")) if visible else rivals
    return list(range(place % count, count, rivals))
