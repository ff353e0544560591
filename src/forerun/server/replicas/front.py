"""The app behind the command's own socket, which passes each request to a replica.

Serve's HTTP proxy is not used. Its address and TLS are settings of the whole cluster, it waits
for ever when no replica is left, and its errors are not in OpenAI's shape.
"""

import asyncio
import dataclasses
from collections.abc import Iterable, MutableMapping
from typing import Any

from fastapi import Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from forerun.config.server import ServerConfig
from forerun.server.http.api_error import ApiError, as_api_error, busy
from forerun.server.http.quota import Quota, QuotaClaim
from forerun.server.http.responses import until_disconnect
from forerun.server.http.wire_formats import WireFormat, error_response, wire_format
from forerun.server.reply_size import TOKEN_BYTES
from forerun.utils.log import logger

# How long /health and /metrics wait for a replica. Other requests wait for --stall-timeout, so
# that they outlast a restart.
_PROBE_SECONDS = 5.0
_SMALL_BACKLOG = 2**20

# A reply's messages that have not been sent, and then None, or why it failed.
_Backlog = asyncio.Queue[Message | ApiError | None]


class Front:
    """The ASGI app that relays each request to a replica, and merges their /metrics."""

    def __init__(self, handle: Any, config: ServerConfig) -> None:
        self._handle = handle
        self._answer = handle.options(method_name="answer", stream=True)
        self._config = config
        total = config.max_total_reply_size * TOKEN_BYTES // 2
        self._unsent = Quota(total, small=_SMALL_BACKLOG, reserve=total // 8)  # bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(self._config.root_path)
        try:
            if (scope["method"], path) == ("GET", "/metrics"):
                await (await self._metrics())(scope, receive, send)
                return
            body = await Request(scope, receive).body()
            patience = _PROBE_SECONDS if path == "/health" else self._config.stall_timeout
            if failure := await until_disconnect(self._relay(scope, body, patience, send), receive):
                raise failure
        except ApiError as error:
            await error_response(error, scope)(scope, receive, send)

    def stop_engines(self) -> None:
        asyncio.ensure_future(self._ask_all("stop"))  # noqa: RUF006

    async def _relay(self, scope: Scope, body: bytes, patience: float, send: Send) -> None:
        try:
            batches = await asyncio.wait_for(self._hand_over(scope, body), patience)
        except (asyncio.TimeoutError, RayServeException):
            raise ApiError(503, "No replica is ready; try again shortly.") from None
        backlog: _Backlog = asyncio.Queue()
        with self._unsent.claim() as claim:
            fetching = asyncio.ensure_future(_fetch(batches, backlog, claim))
            try:
                await _pass_on(backlog, claim, send, wire_format(scope["path"]))
            finally:
                fetching.cancel()
                batches.cancel()

    async def _hand_over(self, scope: Scope, body: bytes) -> Any:
        """Returns once a replica has taken the request. One that was already dead is passed over,
        but work that has begun is never repeated, since it may be what killed the replica."""
        while True:
            batches = self._answer.remote(scope, body)
            try:
                await anext(batches)
                return batches
            except RayActorError:
                await asyncio.sleep(0.1)
            except asyncio.CancelledError:
                batches.cancel()
                raise

    async def _ask_all(self, method: str) -> list[Any]:
        """Calls a method on every replica, and returns the answers that come in time."""
        # `results_async` would drop them all if one were late.
        results = self._handle.broadcast(method).results
        try:
            answers = await asyncio.to_thread(
                results, timeout_s=_PROBE_SECONDS, return_exceptions=True
            )
        except (TimeoutError, RayServeException):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _metrics(self) -> Response:
        merged = _Merged(sorted(await self._ask_all("metrics")))
        return Response(generate_latest(merged), media_type="text/plain; version=0.0.4")


async def _fetch(batches: Any, backlog: _Backlog, claim: QuotaClaim) -> None:
    """Moves a replica's reply into the backlog.

    Ray would keep, without limit, what a replica has sent and a client has not read. So it is taken
    at once, and counted here.
    """
    try:
        async for batch in batches:
            for message in batch:
                if not claim.try_resize(claim.size + len(message.get("body", b""))):
                    raise busy("The unread replies are all that --max-total-reply-size allows")
                backlog.put_nowait(message)
        backlog.put_nowait(None)
    except RayError as error:
        logger.warning("A request is lost with its replica (%s).", type(error).__name__)
        backlog.put_nowait(
            ApiError(503, "The replica that had this request has died; send it again.")
        )
    except Exception as error:
        backlog.put_nowait(as_api_error(error))


async def _pass_on(backlog: _Backlog, claim: QuotaClaim, send: Send, wire: WireFormat) -> None:
    """Sends the backlog to the client.

    A reply that fails after its start ends with an event if it is a stream. Any other is cut short,
    which its client sees from its length.
    """
    headers, tail, events = None, b"\n\n", 0
    while isinstance(message := await backlog.get(), MutableMapping):
        if message["type"] == "http.response.start":
            headers = Headers(raw=message["headers"])
        await send(message)
        body = message.get("body", b"")
        claim.resize(claim.size - len(body))
        events += body.count(b"\n\n")
        tail = (tail + body[-2:])[-2:]
    if message and headers is None:
        raise message
    if message and headers and "event-stream" in headers.get("content-type", ""):
        ending = wire.last_events([wire.error_event(message, events)], tail)
        await send({"type": "http.response.body", "body": ending})


@dataclasses.dataclass
class _Merged:
    """The replicas' metrics as one collector. As in vLLM, the label `engine` tells them apart."""

    scrapes: list[tuple[int, bytes]]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for number, text in self.scrapes:
            for family in text_string_to_metric_families(text.decode()):
                for sample in family.samples:
                    sample.labels["engine"] = str(number)
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        return families.values()
