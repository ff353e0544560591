"""Accepts connections up to a limit, and closes those whose clients keep the server waiting.

uvicorn alone accepts until the process has no descriptor left, and waits for ever both for a
request's head and for a reply to be read.
"""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from forerun.config.server import ServerConfig
from forerun.server.http.api_error import busy
from forerun.server.http.deadlines import TimeAllowance
from forerun.utils.log import logger

# A new connection has this long to show its request before it can be closed to make room.
_GRACE_SECONDS = 0.1
# Descriptors that are kept for the files and pipes that requests open.
_OTHER_FILES = 128
# Connections that no POST may occupy, so that probes and refusals get through.
_MOST_SPARE = 64


def affordable_connections(wanted: int) -> int:
    """How many of the wanted connections the limit on open files allows, once that has been raised
    as far as it may be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = psutil.Process().num_fds()
    needed = in_use + _OTHER_FILES + wanted
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    soft = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    free = soft - in_use
    count = max(2, min(wanted, free - min(_OTHER_FILES, free // 2)))
    if count < wanted:
        logger.warning(
            "The limit of %d open files leaves room for %d connections; raise it with `ulimit -n`.",
            soft,
            count,
        )
    return count


class Connections:
    """All open connections. At the limit, a new one takes the place of the one that has waited
    longest for its client's request."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self._open: set[Connection] = set()
        self._waiting: dict[Connection, float] = {}  # since when, the earliest first
        self._answering = 0  # POSTs whose bodies have arrived

    async def accept(
        self, listener: socket.socket, settings: uvicorn.Config, state: ServerState
    ) -> None:
        """Accepts connections until it is cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:  # the client has gone, or the machine is out of descriptors
                logger.debug("A connection was not accepted (%s).", error)
                await asyncio.sleep(_GRACE_SECONDS)
                continue
            try:
                await self._make_room()
            except asyncio.CancelledError:
                client.close()
                raise
            connection = Connection(self, client, settings, state)
            self._open.add(connection)
            self.mark_waiting(connection)
            await asyncio.sleep(0)  # `sock_accept` does not yield while the backlog lasts

    def abort_all(self) -> None:
        for connection in list(self._open):
            connection.abort()

    def mark_waiting(self, connection: "Connection") -> None:
        if connection in self._open:
            self._waiting.setdefault(connection, time.monotonic())

    def forget(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs one request, and keeps its connection from being given away while it is answered.
        The app's `receive` raises an `ApiError` if too many are being answered."""
        connection: Connection = scope["state"].pop("connection")
        is_counted = False

        async def receive_body() -> Message:
            nonlocal is_counted
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._check_room()
                self._answering, is_counted = self._answering + 1, True
                self._waiting.pop(connection, None)
            return message

        def release() -> None:
            nonlocal is_counted
            self._answering, is_counted = self._answering - is_counted, False

        async def send_reply(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                release()  # the client's next request can arrive before the app has returned

        async def send_short_reply(message: Message) -> None:
            self.mark_waiting(connection)  # only the client can delay the rest
            await send(message)

        connection.begin_request()
        try:
            if scope["method"] == "POST":
                await app(scope, receive_body, send_reply)
            else:
                self._waiting.pop(connection, None)
                await app(scope, receive, send_short_reply)
        finally:
            release()
            connection.end_request()

    def _check_room(self) -> None:
        limit = self.config.max_connections
        if self._answering >= limit - min(_MOST_SPARE, max(1, limit // 8)):
            raise busy("The server has all the requests that --max-connections allows", 503)

    async def _make_room(self) -> None:
        while len(self._open) >= self.config.max_connections:
            oldest, since = next(iter(self._waiting.items()), (None, 0.0))
            if oldest and time.monotonic() - since >= _GRACE_SECONDS:
                oldest.abort()
            else:
                await asyncio.sleep(_GRACE_SECONDS / 4)


class Connection(H11Protocol):
    """One client's socket, from before any TLS handshake."""

    def __init__(
        self,
        owner: Connections,
        client: socket.socket,
        settings: uvicorn.Config,
        state: ServerState,
    ) -> None:
        super().__init__(settings, state, {"connection": self})
        self._owner = owner
        self._requests = 0  # briefly 2, when a client sends ahead
        self._head_timer = _Timer(self.abort)
        self._read_timer = _Timer(self.abort)
        self._read_allowance = TimeAllowance(owner.config.send_timeout)
        self._blocked_since, self._blocked_bytes = 0.0, 0
        self._head_timer.start(owner.config.receive_timeout)
        tls: dict[str, Any] = {"ssl": settings.ssl}
        self._opening = self.loop.create_task(
            self.loop.connect_accepted_socket(lambda: self, client, **tls)
        )
        self._opening.add_done_callback(partial(self._check_opened, client))

    def abort(self) -> None:
        self._opening.cancel()
        if self.transport:
            self.transport.abort()
        self._forget()

    def begin_request(self) -> None:
        self._requests += 1
        self._head_timer.stop()

    def end_request(self) -> None:
        self._requests -= 1
        if self._requests or self not in self.connections:
            return
        config = self._owner.config
        is_sent = not self.transport.get_write_buffer_size()
        self._head_timer.start(config.receive_timeout + (0 if is_sent else config.send_timeout))
        self._owner.mark_waiting(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked_since = time.monotonic()
        self._blocked_bytes = self.transport.get_write_buffer_size()
        self._read_timer.start(self._read_allowance.seconds)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._read_timer.stop()
        self._read_allowance.record(time.monotonic() - self._blocked_since, self._blocked_bytes)

    def _check_opened(self, client: socket.socket, opening: "asyncio.Task[Any]") -> None:
        if opening.cancelled() or opening.exception():  # such as a failed handshake
            self._forget()
            self.loop.call_soon(client.close)

    def _forget(self) -> None:
        self._head_timer.stop()
        self._read_timer.stop()
        self._owner.forget(self)


class _Timer:
    def __init__(self, on_expiry: Callable[[], None]) -> None:
        self._on_expiry = on_expiry
        self._handle: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        self.stop()
        self._handle = asyncio.get_running_loop().call_later(seconds, self._on_expiry)

    def stop(self) -> None:
        if self._handle:
            self._handle.cancel()
