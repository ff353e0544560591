"""Carries a reply to its client, and stops the work as soon as the client has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.server.http.encoding import json_pieces
from forerun.server.http.errors import ApiError, as_api_error
from forerun.utils.log import logger

Json = dict[str, Any]

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
# Some clients split a stream into lines at these too. JSON escapes the other line breaks itself.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class Client:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def send_json(self, build: Callable[[], Json]) -> None:
        """A reply with many logprobs takes long to build, so that is done off the event loop."""
        pieces = await asyncio.to_thread(lambda: json_pieces(build()))
        length = b"%d" % sum(map(len, pieces))
        await self._start([(b"content-type", b"application/json"), (b"content-length", length)])
        for place, piece in enumerate(pieces, 1):
            await self._write(piece, is_last=place == len(pieces))

    async def send_events(self, batches: AsyncGenerator[list[Json], None]) -> None:
        """Once the status has been sent, a failure can only be an event."""
        await self._start(_EVENT_HEADERS)
        try:
            async with aclosing(batches):
                async for events in batches:
                    await self._write(b"".join(map(_event, events)))
        except Exception as error:
            await self._write(_event(_reported(error).body()))
        await self._write(b"data: [DONE]\n\n", is_last=True)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": [*headers]})

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _event(value: Json) -> bytes:
    text = _encode(value)
    return f"data: {text if text.isascii() else text.translate(_LINE_BREAKS)}\n\n".encode()


class CancellableResponse(Response):
    """A response that does its work while it is being sent. An error that the work raises
    before it writes anything becomes an ordinary error response."""

    def __init__(self, work: Callable[[Client], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := await until_disconnect(self._work(Client(send)), receive):
            await _reported(error).response()(scope, receive, send)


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
    return refusal


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
