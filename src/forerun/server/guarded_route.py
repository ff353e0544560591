"""The kind of route that needs the key, and whose body is strict JSON."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from forerun.server.http.access import check_key
from forerun.server.http.api_error import ApiError
from forerun.server.http.json_body import parse_json
from forerun.server.service import Service

# A smaller body is parsed sooner than a thread can be asked to.
_INLINE_BYTES = 2**14


class GuardedRoute(APIRoute):
    """A route that checks the API key and parses the body first.

    It leaves `key_label` and `body_bytes` in the request's state.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_if_admitted(request: Request) -> Response:
            service: Service = request.app.state.service
            request.state.key_label = check_key(request.headers, service.config.api_key)
            request.state.body_bytes = 0
            if request.method == "POST":
                request = await _parsed(request, service)
            return await handle(request)

        return handle_if_admitted


class _ParsedRequest(Request):
    def __init__(self, request: Request, data: bytes, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._data = data
        self._value = value

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> Any:
        return self._value


async def _parsed(request: Request, service: Service) -> Request:
    # A web page can post other types to this machine without the browser asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON; send `Content-Type: application/json`.")
    data = await request.body()
    request.state.body_bytes = size = len(data)
    parse = partial(parse_json, data, service.config.max_body_items)
    value = parse() if size <= _INLINE_BYTES else await service.workers.run("parse", size, parse)
    return _ParsedRequest(request, data, value)
