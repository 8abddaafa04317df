"""The processes of a distributed run. With one process, nothing here touches the network.

JAX's own runtime cannot do this job: its client aborts a process that loses process 0 (xla/pjrt/distributed/client.h),
and its collectives time out and want as many devices in each process.
"""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
import psutil
from jax._src.distributed import global_state  # No public name gives the coordinator's address.

from jaxpomdp.sweeps import signals
from jaxpomdp.sweeps.links import REMEDY, STOP, Address, Link, Message, admit, call, parse_address

PARTING_SECONDS = 60.0  # For which a process that stops lets the others save.
_link: Link | None = None


class Processes:
    """This process among the others. Whatever waits for one that has stopped raises a ConnectionError."""

    def __init__(self) -> None:
        if _link is None and jax.distributed.is_initialized() and global_state.num_processes > 1:
            _take_over_from_jax()
        self._link = _link or Link(1, 0, {})
        self.size, self.rank = self._link.size, self._link.rank

    def share(self, topic: str, body: bytes = b"") -> list[bytes | bytearray]:
        """Every process's body, once all have come this far."""
        link = self._link
        own = Message(self.rank, link.sweep, topic.encode(), body)
        link.send(own)
        with link.arrival:
            while True:
                first = {self.rank: own}
                for message in link.unread():
                    if first.setdefault(message.sender, message).topic != own.topic:
                        raise _interruption(message)
                if len(first) == self.size:
                    break
                link.arrival.wait()
            link.inbox = [message for message in link.inbox if message is not first[message.sender]]
        return [first[rank].body for rank in range(self.size)]

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Every process's array, stacked."""
        bodies = self.share("array", array.tobytes())
        return np.stack([np.frombuffer(body, array.dtype).reshape(array.shape) for body in bodies])

    def keep_in_touch(self) -> None:
        """Raise if another process has stopped. It waits for none."""
        for message in self._link.unread():
            if message.topic == STOP:
                raise _interruption(message)

    def stop(self, error: BaseException) -> None:
        """Tell the others why this process cannot go on."""
        link, cause = self._link, str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, ConnectionError) and str(error).endswith(REMEDY):
            line = str(error)
        elif isinstance(error, Exception):
            line = f"Process {self.rank} failed: {cause}. {REMEDY}"
        else:
            line = f"Process {self.rank} was told to stop. {REMEDY}"
        if not link.has_stopped:
            link.has_stopped = True
            link.send(Message(self.rank, link.sweep, STOP, line.encode(errors="replace")))

    def wait_until_stopped(self) -> None:
        """Until all the others have stopped too, and so have saved."""
        link = self._link
        with link.arrival:
            link.arrival.wait_for(
                lambda: len({own.sender for own in link.unread() if own.topic == STOP}) == self.size - 1,
                PARTING_SECONDS,
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that succeeds in every process or in none. After either, they can begin another."""
        link = self._link
        link.depth += 1
        try:
            yield
            self.share("end")
        except BaseException as error:
            self.stop(error)
            raise
        finally:
            link.depth -= 1
            if link.depth == 0:
                with link.arrival:
                    link.inbox = [message for message in link.inbox if not 0 <= message.sweep <= link.sweep]
                    link.sweep, link.has_stopped = link.sweep + 1, False


def _interruption(message: Message) -> ConnectionError:
    if message.topic == STOP:
        return ConnectionError(message.body.decode())
    return ConnectionError(f"The processes are out of step: not all have the same command and the same files. {REMEDY}")


def join(coordinator: Address, size: int, rank: int, listen_on: Address | None = None) -> None:
    """Meet the others. Until all have come, process 0 listens on `listen_on`, or else on `coordinator` alone."""
    global _link
    if not 0 <= rank < size:
        raise ValueError(f"The ids of {size} processes run from 0 to {size - 1}, and this one's is {rank}.")
    if size > 1:
        peers = admit(listen_on or coordinator, size) if rank == 0 else {0: call(coordinator, size, rank)}
        _link = Link(size, rank, peers)


def _take_over_from_jax() -> None:
    """Meet where the caller's `jax.distributed` met, and end that, so that it cannot abort a process unsaved."""
    coordinator = parse_address(str(global_state.coordinator_address))
    size, rank, client = global_state.num_processes, global_state.process_id, global_state.client
    assert client is not None
    client.wait_at_barrier("jaxpomdp", 2**31 - 1)  # The two steps below wait only minutes for a process that is late.
    jax.local_devices()  # The back end needs the runtime in order to start.
    own = psutil.Process().net_connections("tcp") if rank == 0 else []
    listening = [one.laddr[:2] for one in own if one.status == psutil.CONN_LISTEN and one.laddr[1] == coordinator[1]]
    jax.distributed.shutdown()
    signals.take_back_sigterm()
    join(coordinator, size, rank, next(iter(listening), None))
