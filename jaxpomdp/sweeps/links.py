"""The connections between the processes of a distributed run.

Each holds one TCP connection to process 0, which passes every message on to all the others. The kernel closes the
connection of a process that dies and keeps that of a slow one, so once they have met no wait needs a time limit.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from typing import NamedTuple

JOIN_SECONDS = 300.0  # A process that has not yet connected cannot be told from one that never will.
GREETING_SECONDS = 5.0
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


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The coordinator must be HOST:PORT, as in node0:7000, not {text!r}.")
    return host.strip("[]"), int(port)


def admit(address: Address, size: int) -> dict[int, socket.socket]:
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


def call(coordinator: Address, size: int, rank: int) -> socket.socket:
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
