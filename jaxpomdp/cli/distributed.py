"""Starting the engine that `train` runs on: `jax.distributed`, or a client of a Dask cluster."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import jax

from jaxpomdp.checks.extras import optional

HEARTBEAT_SECONDS = 30  # After which a silent process counts as dead.


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    with optional("distributed", "dask").Client(address, set_as_default=False) as client:
        yield client.get_executor()


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    """Run the block in all processes. Only process 0 goes on after it, to give the result."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    arguments = _arguments(coordinator, processes, process_id)
    try:
        jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    except ValueError:
        raise ValueError(
            "Neither srun nor Open MPI's mpirun started this process. "
            "Use one of them, or give --coordinator, --processes and --process-id."
        ) from None
    try:
        yield
    except BaseException as error:
        # On its way out JAX would wait minutes for the others, who stop only once this process is gone.
        atexit.register(_leave, error.code if isinstance(error, SystemExit) else 2)
        raise
    if jax.process_index() > 0:
        raise SystemExit(0)


def _leave(code: Any) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _arguments(coordinator: str | None, processes: int | None, process_id: int | None) -> dict[str, Any]:
    env = os.environ
    arguments: dict[str, Any] = {"num_processes": processes, "process_id": process_id}
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"The coordinator must be HOST:PORT, as in node0:7000, not {coordinator!r}.")
        arguments |= {"coordinator_address": coordinator, "coordinator_bind_address": coordinator}
    if processes is not None and process_id is not None and process_id >= processes:
        raise ValueError(
            f"The ids of {processes} processes run from 0 to {processes - 1}, and this one's is {process_id}."
        )
    # JAX knows Open MPI 5 only by mpi4py.
    if "OMPI_COMM_WORLD_RANK" in env and "OMPI_MCA_orte_hnp_uri" not in env:
        if coordinator is None and "JAX_COORDINATOR_ADDRESS" not in env:
            optional("mpi4py", "mpi")
            arguments["cluster_detection_method"] = "mpi4py"
        elif processes is None and process_id is None:
            arguments |= {
                "num_processes": int(env["OMPI_COMM_WORLD_SIZE"]),
                "process_id": int(env["OMPI_COMM_WORLD_RANK"]),
            }
    # Under a launcher JAX gives each process one GPU, even one that has its machine to itself.
    is_alone = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1" or env.get("SLURM_STEP_NUM_NODES", "") == env.get(
        "SLURM_NTASKS"
    )
    if is_alone and env.get("CUDA_VISIBLE_DEVICES") and "JAX_LOCAL_DEVICE_IDS" not in env:
        arguments["local_device_ids"] = list(range(len(env["CUDA_VISIBLE_DEVICES"].split(","))))
    return arguments
