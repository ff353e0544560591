"""Carries a reply to its client, and stops the work as soon as the client has left."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.server.http.api_error import ApiError, as_api_error
from forerun.server.http.encoding import Json
from forerun.server.http.wire_formats import WireFormat, error_response, wire_format
from forerun.utils.log import logger

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]
_COMMENT = b": keep-alive\n\n"


class ReplyWriter:
    """Sends one reply with the status 200."""

    def __init__(self, send: Send, wire: WireFormat) -> None:
        self.wire = wire
        self._send = send
        self._lock = asyncio.Lock()
        self._last_write = time.monotonic()
        self._tail = b"\n\n"  # of what has been written; each event ends so

    async def send_json(self, pieces: list[bytes]) -> None:
        """Sends a JSON body in pieces, and empties the list as it goes."""
        length = b"%d" % sum(map(len, pieces))
        await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        while pieces:
            await self._write(pieces.pop(0), is_last=not pieces)
            await asyncio.sleep(0)  # a write to a fast reader does not yield

    async def send_events(
        self,
        pieces: AsyncGenerator[bytes, None],
        keep_alive: float,
        heartbeat: Callable[[], list[Json]],
        failure: Callable[[ApiError], list[Json]],
    ) -> None:
        """Sends a stream of server-sent events.

        Once the status has been sent, a failure can only be an event. After each `keep_alive`
        seconds of silence, unless that is 0, the heartbeat's events are sent, or a comment line.
        """
        await self._start(_EVENT_HEADERS)
        commenting = asyncio.ensure_future(self._keep_alive(keep_alive, heartbeat))
        ending = self.wire.ending
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    async with self._lock:
                        await self._write(piece)
        except Exception as error:
            refusal = _reported(error)
            events = failure(refusal) or [self.wire.error_event(refusal, 0)]
            ending = self.wire.last_events(events, self._tail)
        finally:
            commenting.cancel()
        await self._write(ending, is_last=True)

    async def _keep_alive(self, interval: float, heartbeat: Callable[[], list[Json]]) -> None:
        while interval:
            await asyncio.sleep(self._last_write + interval - time.monotonic())
            async with self._lock:
                if time.monotonic() >= self._last_write + interval:
                    sign = b""
                    if self._tail == b"\n\n":
                        sign = b"".join(self.wire.pieces(heartbeat())) or _COMMENT
                    await self._write(sign)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": [*headers]})
        self._last_write = time.monotonic()

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._last_write, self._tail = time.monotonic(), (self._tail + data[-2:])[-2:]


class CancellableResponse(Response):
    """A response that does its work while it is being sent. An error that the work raises
    before it writes anything becomes an ordinary error response."""

    def __init__(self, work: Callable[[ReplyWriter], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ReplyWriter(send, wire_format(scope["path"]))
        if error := await until_disconnect(self._work(writer), receive):
            await error_response(_reported(error), scope)(scope, receive, send)


async def until_disconnect(work: Awaitable[None], receive: Receive) -> BaseException | None:
    """Cancels the work if the client leaves. Returns what it raised."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(_disconnect(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.exception()


def _reported(error: BaseException) -> ApiError:
    refusal = as_api_error(error)
    if refusal.status == 500:
        logger.error("A request is answered with an internal error.", exc_info=error)
    # Its frames hold the call's body, and refer back to it. A body is so few objects that many
    # would pile up before the garbage collector ran.
    cause: BaseException | None = error
    while cause:
        cause.__traceback__, cause = None, cause.__context__
    return refusal


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
