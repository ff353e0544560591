"""The front of the replicas, before a stand-in for Ray Serve's handle."""

import asyncio
import json

import pytest

from forerun.config.server import ServerConfig
from forerun.server.replicas.front import Front

PIECE = b"data: %s\n\n" % (b"1" * 2**16)


class Handle:
    """Its replica sends a stream of 100 pieces as fast as they are taken."""

    def __init__(self):
        self.taken, self.was_cancelled = 0, False
        self._batches = self._stream()

    async def _stream(self):
        yield []
        headers = [(b"content-type", b"text/event-stream")]
        yield [{"type": "http.response.start", "status": 200, "headers": headers}]
        for self.taken in range(1, 101):
            await asyncio.sleep(0)
            yield [{"type": "http.response.body", "body": PIECE, "more_body": self.taken < 100}]

    def options(self, **_):
        return self

    def remote(self, *_):
        return self

    def cancel(self):
        self.was_cancelled = True

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self._batches)


@pytest.mark.parametrize("reads", [True, False])
def test_what_a_client_has_not_read_is_bounded(reads):
    handle, sent = Handle(), []
    front = Front(handle, ServerConfig(max_total_reply_size=2**16))  # 1 MiB

    async def run():
        incoming, is_reading = asyncio.Queue(), asyncio.Event()
        incoming.put_nowait({"type": "http.request", "body": b"{}"})

        async def send(message):
            if not reads:
                await is_reading.wait()
            sent.append(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
        with front._unsent.claim() as other:
            other.resize(1)
            relaying = asyncio.ensure_future(front(scope, incoming.get, send))
            for _ in range(1000):
                await asyncio.sleep(0)
            is_reading.set()
            await relaying

    asyncio.run(run())
    assert front._unsent.held == 0 and handle.was_cancelled
    if reads:
        assert b"".join(sent) == PIECE * 100
    else:
        failure, done = sent[-1].decode().split("\n\n")[:2]
        assert json.loads(failure.removeprefix("data: "))["error"]["code"] == 429
        assert done == "data: [DONE]" and handle.taken <= 16
