"""The app behind the command's own socket, which passes each request to a replica.

Serve's HTTP proxy is not used. Its address and TLS are settings of the whole cluster, it waits
for ever when no replica is left, and its errors are not in OpenAI's shape.
"""

import asyncio
import dataclasses
from collections.abc import Iterable
from typing import Any

from fastapi import Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message, Receive, Scope, Send

from forerun.config.server import ServerConfig
from forerun.server.http.errors import ApiError
from forerun.server.http.responses import until_disconnect
from forerun.utils.log import logger

# How long /health and /metrics wait for a replica. Other requests wait for --stall-timeout, so
# that they outlast a restart.
_PROBE_SECONDS = 5.0


class Front:
    def __init__(self, handle: Any, config: ServerConfig) -> None:
        self._handle = handle
        self._answer = handle.options(method_name="answer", stream=True)
        self._config = config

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
            await error.response()(scope, receive, send)

    def stop_engines(self) -> None:
        asyncio.ensure_future(self._ask_all("stop"))  # noqa: RUF006

    async def _relay(self, scope: Scope, body: bytes, patience: float, send: Send) -> None:
        try:
            batches = await asyncio.wait_for(self._hand_over(scope, body), patience)
        except (asyncio.TimeoutError, RayServeException):
            raise ApiError(503, "No replica is ready; try again shortly.") from None
        has_begun = False
        try:
            async for batch in batches:
                has_begun = True
                for message in batch:
                    await send(message)
        except RayError as error:
            logger.warning("A request is lost with its replica (%s).", type(error).__name__)
            lost = ApiError(503, "The replica that had this request has died; send it again.")
            if not has_begun:
                raise lost from None
            # Only a stream comes in several batches.
            await send(_last_events(lost))
        finally:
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
        """The answers that come in time."""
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


def _last_events(error: ApiError) -> Message:
    events = b"data: %s\n\ndata: [DONE]\n\n" % bytes(error.response().body)
    return {"type": "http.response.body", "body": events}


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
