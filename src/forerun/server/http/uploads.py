"""Reads request bodies, within limits on their size, their total and their time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Receive

from forerun.config.server import ServerConfig
from forerun.server.http.api_error import ApiError, busy, shutting_down
from forerun.server.http.deadlines import LEAST_BYTES_A_SECOND, TimeAllowance
from forerun.server.http.quota import Quota, QuotaClaim

_SMALL_BODY = 256 * 1024
# An upload that has been silent for so long gives way to other bodies, and to a shutdown.
_STALL_SECONDS = 2.0
_POLL_SECONDS = 0.25


@dataclass(eq=False)
class _Upload:
    claim: QuotaClaim
    chunks: list[bytes] = field(default_factory=list)
    last_heard: float = field(default_factory=time.monotonic)
    was_dropped: bool = False

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() - self.last_heard > _STALL_SECONDS


class Uploads:
    """The request bodies that the server holds, and their shared budget of bytes."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        total = config.max_total_body_bytes
        self._bytes = Quota(total, _SMALL_BODY, reserve=total // 4)
        self._open: set[_Upload] = set()
        self._drain_end = math.inf

    def drain(self, seconds: float) -> None:
        """From now on an upload gets a 503 if it stalls, or has not ended within the time."""
        self._drain_end = time.monotonic() + seconds

    @asynccontextmanager
    async def body(self, headers: Headers, receive: Receive) -> AsyncIterator[bytes]:
        """Reads one request's body. Its bytes count towards the total until the block ends."""
        declared = headers.get("content-length", "")
        if declared.isdecimal():
            self._check_size(int(declared))
        with self._bytes.claim() as claim:
            upload = _Upload(claim)
            self._open.add(upload)
            try:
                await self._read(upload, receive)
                data = b"".join(upload.chunks)
            finally:
                self._open.remove(upload)
                upload.chunks.clear()
            yield data

    async def _read(self, upload: _Upload, receive: Receive) -> None:
        allowance, has_more = TimeAllowance(self._config.receive_timeout), True
        while has_more:
            start = time.monotonic()
            try:
                message = await asyncio.wait_for(receive(), _POLL_SECONDS)
            except asyncio.TimeoutError:
                message = {"type": "http.request", "more_body": True}
            if message["type"] == "http.disconnect":
                raise ApiError(400, "The connection closed before the body's end.")
            if upload.was_dropped:
                raise ApiError(408, "The body stalled while others needed its room; send it again.")
            has_more = message.get("more_body", False)
            if chunk := message.get("body", b""):
                self._add(upload, chunk)
            allowance.record(time.monotonic() - start, len(chunk))
            if has_more:
                self._check_time(upload, allowance)

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        upload.last_heard = time.monotonic()
        size = upload.claim.size + len(chunk)
        self._check_size(size)
        while not upload.claim.try_resize(size):
            stalled = [other for other in self._open if other.claim.size and other.has_stalled]
            if not stalled:
                raise busy("The server holds all the bodies that --max-total-body-bytes allows")
            largest = max(stalled, key=lambda other: other.claim.size)
            largest.was_dropped = True
            largest.chunks.clear()
            largest.claim.resize(0)
        upload.chunks.append(chunk)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._config.max_body_bytes):
            raise ApiError(
                413, f"The body is over {limit:,} bytes; send less, or raise --max-body-bytes."
            )

    def _check_time(self, upload: _Upload, allowance: TimeAllowance) -> None:
        is_late = allowance.seconds <= 0
        is_draining = self._drain_end < math.inf
        if is_draining and (is_late or upload.has_stalled or time.monotonic() > self._drain_end):
            raise shutting_down()
        if is_late:
            raise ApiError(
                408,
                f"The body came too slowly; send {LEAST_BYTES_A_SECOND:,} bytes a second with no "
                f"pause of {self._config.receive_timeout:g} s, or raise --receive-timeout.",
            )
