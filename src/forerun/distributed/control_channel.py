"""The connection between rank 0 and another rank. Orders go one way and news the other."""

import pickle
import select
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

BEAT_SECONDS = 0.25
_LENGTH = struct.Struct("<Q")


class Invitation(NamedTuple):
    """All that a new process needs. Nothing is unpickled from a caller that lacks the secret."""

    host: str
    port: int
    secret: bytes
    rank: int


@dataclass
class RankProgress:
    """All ranks obey the same orders, so the one that is furthest behind holds the others up."""

    marks: int = 0  # one for the start of each order, and one for its end
    steps: int = 0  # since the last mark
    is_busy: bool = False

    def mark(self, is_busy: bool) -> None:
        self.marks, self.steps, self.is_busy = self.marks + 1, 0, is_busy


class ControlChannel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, *message: Any) -> None:
        self.send_pickle(pickle.dumps(message))

    def send_pickle(self, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(_LENGTH.pack(len(data)) + data)

    def receive_pickle(self) -> bytearray:
        """Raises `OSError` once the other side has gone."""
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def hang_up(self) -> None:
        """Also wakes any thread that is blocked on this line."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (received := self._connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[received:]
        return data


def readable(sources: list[Any], seconds: float) -> list[Any]:
    """`select.select` fails for descriptors above 1023, which a busy server has."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(1000 * seconds)}
    return [source for source in sources if source.fileno() in ready]
