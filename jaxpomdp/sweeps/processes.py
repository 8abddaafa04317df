"""The processes of a distributed run. With one process, nothing here touches the network.

Each holds one TCP connection to process 0, which passes every message on to all the others. The kernel closes the
connection of a process that dies and keeps that of a slow one, so once they have met no wait needs a time limit.

JAX's own runtime cannot do this job: its client aborts a process that loses process 0 (xla/pjrt/distributed/client.h),
and its collectives time out and want as many devices in each process.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax._src.distributed import global_state  # No public name gives the coordinator's address.

from jaxpomdp.sweeps import signals

JOIN_SECONDS = 300.0  # A process that has not yet connected cannot be told from one that never will.
GREETING_SECONDS = 5.0
PARTING_SECONDS = 60.0  # For which a process that stops lets the others save.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 7}  # A machine that is silent for 100 s is lost.
NAME, GREETING = b"jaxpomdp1", struct.Struct("!9sQQ")  # Then the number of processes, and the sender's.
HEADER = struct.Struct("!Iq16pQ")  # A message's sender, sweep and topic, and the length of its body.
STOP, EVERY_SWEEP = b"stop", -1
REMEDY = "A run with a folder goes on from its checkpoints if you start it again."
Address = tuple[str, int]


class Message(NamedTuple):
    sender: int
    sweep: int  # How many came before it. So what a failed one leaves unread cannot reach the next.
    topic: bytes
    body: bytes | bytearray  # For STOP, the line that the others stop with.


class Link:
    """This process's connections, each with a thread that reads it however busy the process is."""

    def __init__(self, size: int, rank: int, peers: dict[int, socket.socket]) -> None:
        self.size, self.rank, self._peers = size, rank, peers
        self.sweep, self.depth, self.has_stopped = 0, 0, False
        self.inbox: list[Message] = []
        self.arrival = threading.Condition()
        self._writing = {peer: threading.Lock() for peer in peers}
        for peer, connection in peers.items():
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(lambda name: hasattr(socket, name), KEEPALIVE):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE[name])
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()

    def send(self, message: Message, source: int | None = None) -> None:
        for peer in self._peers.keys() - {source}:
            with self._writing[peer]:
                _write(self._peers[peer], message)

    def unread(self) -> list[Message]:
        with self.arrival:
            return [message for message in self.inbox if message.sweep in (self.sweep, EVERY_SWEEP)]

    def _listen(self, peer: int) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    sender, sweep, topic, length = HEADER.unpack(_read(self._peers[peer], HEADER.size))
                    self._deliver(Message(sender, sweep, topic, _read(self._peers[peer], length)), peer)
        finally:
            _hang_up(self._peers[peer])
            line = f"Process {peer} has died or been cut off. {REMEDY}".encode()
            for lost in [peer] if self.rank == 0 else set(range(self.size)) - {self.rank}:  # All spoke through 0.
                self._deliver(Message(lost, EVERY_SWEEP, STOP, line), peer)

    def _deliver(self, message: Message, source: int) -> None:
        self.send(message, source)  # First, since process 0 may exit as soon as it has the message itself.
        with self.arrival:
            self.inbox.append(message)
            self.arrival.notify()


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


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The coordinator must be HOST:PORT, as in node0:7000, not {text!r}.")
    return host.strip("[]"), int(port)


def join(coordinator: Address, size: int, rank: int, listen_on: Address | None = None) -> None:
    """Meet the others. Until all have come, process 0 listens on `listen_on`, or else on `coordinator` alone."""
    global _link
    if not 0 <= rank < size:
        raise ValueError(f"The ids of {size} processes run from 0 to {size - 1}, and this one's is {rank}.")
    if size > 1:
        peers = _admit(listen_on or coordinator, size) if rank == 0 else {0: _call(coordinator, size, rank)}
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


def _admit(address: Address, size: int) -> dict[int, socket.socket]:
    peers: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOIN_SECONDS
    with _server(address) as server:
        while len(peers) < size - 1:
            try:
                server.settimeout(max(deadline - time.monotonic(), 0.01))
                connection = server.accept()[0]
            except TimeoutError:
                late = min(set(range(1, size)) - peers.keys())
                line = (
                    f"Process {late} did not join in {JOIN_SECONDS:.0f} s. Check that it runs and can reach process 0."
                )
                raise _refusal(line, *peers.values()) from None
            if (greeting := _greeting(connection, GREETING_SECONDS)) is None:
                connection.close()  # Unanswered, so that a process which was only slow calls again.
                continue
            with contextlib.suppress(OSError):
                connection.sendall(GREETING.pack(NAME, size, 0))
            their_size, rank = greeting
            if their_size != size or rank in peers or not 0 < rank < size:
                line = (
                    f"Process {rank} of {their_size} has no place in this run of {size}. "
                    "Give each process the same number of processes and an id of its own."
                )
                raise _refusal(line, connection, *peers.values())
            peers[rank] = connection
    return peers


def _server(address: Address) -> socket.socket:
    """The host "" is every interface."""
    host, port = address
    try:
        both = socket.has_dualstack_ipv6() and (not host or ":" in host)
        if both or not host:
            return socket.create_server(
                address, family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
            )
        # Of a name's addresses, one of version 4 is the likeliest to be reached.
        family, *_, found = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda own: own[0])
        return socket.create_server(found, family=family)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) or not error.errno else os.strerror(error.errno)
        raise ConnectionError(
            f"Process 0 cannot listen on {host}:{port}: {cause}. Name a coordinator on its machine, with a free port."
        ) from error


def _refusal(line: str, *connections: socket.socket) -> ConnectionError:
    for connection in connections:
        with connection:
            _write(connection, Message(0, EVERY_SWEEP, STOP, line.encode()))
    return ConnectionError(line)


def _call(coordinator: Address, size: int, rank: int) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(OSError):  # Process 0 may start later, and even its name may not be known yet.
            connection = socket.create_connection(coordinator, GREETING_SECONDS)
            connection.sendall(GREETING.pack(NAME, size, rank))
            # It answers one at a time. To give up and call again would look like a second process with this id.
            if (greeting := _greeting(connection, left)) is not None and greeting[1] == 0:
                return connection
            connection.close()
        time.sleep(0.2)
    raise ConnectionError(
        f"Process 0 did not answer at {coordinator[0]}:{coordinator[1]} in {JOIN_SECONDS:.0f} s. "
        "Check that it runs, and name a coordinator that this machine can reach."
    )


def _greeting(connection: socket.socket, seconds: float) -> tuple[int, int] | None:
    """The other side's number of processes and id, or None if it is some other program."""
    with contextlib.suppress(OSError):
        connection.settimeout(seconds)
        name, size, rank = GREETING.unpack(_read(connection, GREETING.size))
        if name == NAME:
            return size, rank
    return None


def _read(connection: socket.socket, length: int) -> bytearray:
    body = bytearray(length)
    rest = memoryview(body)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return body


def _write(connection: socket.socket, message: Message) -> None:
    try:
        connection.sendall(HEADER.pack(*message[:3], len(message.body)) + message.body)
    except OSError:  # The thread that reads this connection reports its loss.
        pass
    except BaseException:  # Nothing that follows half a message could be read.
        _hang_up(connection)
        raise


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
