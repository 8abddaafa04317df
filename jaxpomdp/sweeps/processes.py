"""The processes of a distributed run. With one process, nothing here touches the network."""

import time

import jax
import numpy as np
from jax.experimental import multihost_utils

MEETING_SECONDS = 2.0


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Start `jax.distributed`. Under SLURM or Open MPI it needs no arguments.

    A coordinator that is named listens on that address alone, not on every interface as is JAX's default.
    """
    try:
        jax.distributed.initialize(coordinator, processes, process_id, coordinator_bind_address=coordinator)
    except ValueError as error:
        raise ValueError(
            f"The distributed run could not be set up: {error} Start it with srun or mpirun, "
            "or give the coordinator's address, the number of processes and this process's id."
        ) from error


class Processes:
    """Processes work apart and meet every few seconds, so that none waits in a collective long enough to time out."""

    def __init__(self) -> None:
        self.size, self.rank = jax.process_count(), jax.process_index()
        self._met = time.monotonic()

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Every process's array, stacked. It travels as bytes, so float64 survives."""
        if self.size == 1:
            return array[None]
        try:
            stacked = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ConnectionError("Another process of this run has stopped. Start the run again to go on.") from error
        return np.frombuffer(np.asarray(stacked).tobytes(), array.dtype).reshape(self.size, *array.shape)

    def keep_in_touch(self) -> None:
        if self.size > 1 and time.monotonic() - self._met > MEETING_SECONDS:
            self.gather(np.array(False))
            self._met = time.monotonic()

    def wait_for_all(self) -> None:
        while not self.gather(np.array(True)).all():
            pass
