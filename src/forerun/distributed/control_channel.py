"""The connection between rank 0 and another rank: orders go one way, and reports the other.

`multiprocessing.connection` frames the messages and checks the key. The sockets are opened here,
since its own `Listener` and `Client` lack IPv6, and would let one silent caller block the rest.
"""

import pickle
import queue
import secrets
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, NamedTuple

HEARTBEAT_SECONDS = 0.25
_ACCEPT_SECONDS = 0.02
# Each caller that has yet to prove itself holds a thread. Past this many, the oldest is dropped.
_MOST_CALLERS = 64


class Invitation(NamedTuple):
    """What a new process needs to join rank 0."""

    host: str
    port: int
    authkey: bytes
    rank: int


@dataclass
class RankProgress:
    """How far a rank has come through rank 0's orders, which the watchdog compares.

    All ranks obey the same orders, so the furthest behind holds up all.
    """

    marks: int = 0  # one for the start of each order, and one for its end
    steps: int = 0  # since the last mark
    is_busy: bool = False

    def mark(self, is_busy: bool) -> None:
        self.marks, self.steps, self.is_busy = self.marks + 1, 0, is_busy


class ControlChannel:
    """One end of a connection. Any thread may send on it, and one receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self.connection: Connection[Any, Any] = Connection(connected.dup().detach())
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, *message: Any) -> None:
        self.send_pickle(pickle.dumps(message))

    def send_pickle(self, data: bytes) -> None:
        with self._sending:
            self.connection.send_bytes(data)

    def receive(self) -> Any:
        """The next message. Raises `EOFError` or `OSError` once the other side has gone."""
        return self.connection.recv()

    def hang_up(self) -> None:
        """Ends the connection, and wakes any thread that is blocked on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self.connection.close()
            self._socket.close()


def connect(invitation: Invitation) -> ControlChannel:
    """A channel to rank 0, once each side has proved that it holds the key."""
    channel = ControlChannel(socket.create_connection((invitation.host, invitation.port)))
    answer_challenge(channel.connection, invitation.authkey)
    deliver_challenge(channel.connection, invitation.authkey)
    return channel


class Arrival(NamedTuple):
    """A caller that holds the key."""

    channel: ControlChannel
    address: str
    greeting: Any  # its first message


class ControlListener:
    """Rank 0's port while the ranks start. Nothing is unpickled from a caller without the key."""

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self._host = host
        self._authkey = secrets.token_bytes(32)
        self._unproved: deque[ControlChannel] = deque()
        self._lock = threading.Lock()
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()

    def invitation(self, rank: int) -> Invitation:
        return Invitation(self._host, self._socket.getsockname()[1], self._authkey, rank)

    def accept(self) -> Arrival | None:
        """The next arrival, or None after a short wait. A new thread checks each caller."""
        if wait([self._socket], _ACCEPT_SECONDS):
            with suppress(ConnectionError):  # it has already left
                connected, (address, *_) = self._socket.accept()
                channel = ControlChannel(connected)
                with self._lock:
                    self._unproved.append(channel)
                self._drop_unproved(keep=_MOST_CALLERS)
                threading.Thread(target=self._check, args=(channel, address), daemon=True).start()
        return None if self._arrivals.empty() else self._arrivals.get()

    def close(self) -> None:
        """Channels that `accept` has returned stay open."""
        self._socket.close()
        self._drop_unproved(keep=0)

    def _check(self, channel: ControlChannel, address: str) -> None:
        arrival = None
        with suppress(AuthenticationError, EOFError, OSError):
            deliver_challenge(channel.connection, self._authkey)
            answer_challenge(channel.connection, self._authkey)
            arrival = Arrival(channel, address, channel.receive())
        with self._lock, suppress(ValueError):  # it has been dropped
            self._unproved.remove(channel)
        if arrival:
            self._arrivals.put(arrival)
        else:
            channel.close()

    def _drop_unproved(self, keep: int) -> None:
        with self._lock:
            while len(self._unproved) > keep:
                self._unproved.popleft().hang_up()
