"""What a request passes before its route sees it: the key, the body's size, strict JSON."""

import codecs
import hmac
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from forerun.config.server import ServerConfig
from forerun.errors import first_line
from forerun.server.http.errors import ApiError

# Token ids in these are cheap to check, so only their prompts are counted.
_PROMPT_FIELDS = ("prompt", "input", "tokens")


class GuardedRoute(APIRoute):
    """The key is checked before any of the body is read."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_if_admitted(request: Request) -> Response:
            config: ServerConfig = request.app.state.service.config
            check_key(request, config.api_key or [])
            if request.method == "POST":
                data = await read_body(request, config.max_body_bytes)
                _check_structure(data, config.max_body_items)
                request = _ParsedRequest(request, data)
                _check_items(await request.json(), config.max_body_items)
            return await handle(request)

        return handle_if_admitted


class _ParsedRequest(Request):
    """Python's own parser would let NaN and lone surrogates through."""

    def __init__(self, request: Request, data: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._data = data.removeprefix(codecs.BOM_UTF8)
        try:
            self._value = pydantic_core.from_json(self._data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(
                400,
                f"The body is not valid JSON ({first_line(error)}); send UTF-8, without NaN or "
                "lone surrogates.",
            ) from None

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> Any:
        return self._value


def check_key(request: Request, keys: list[str]) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    matches = [hmac.compare_digest(given, key.encode(errors="surrogateescape")) for key in keys]
    if keys and not any(matches):
        raise ApiError(
            401,
            "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _check_structure(data: bytes, limit: int) -> None:
    """Parsing millions of empty lists would hold up the event loop too. This looks only at
    quotes and brackets, and refuses nothing that could pass `_check_items`."""
    most = limit + len(_PROMPT_FIELDS) + 1  # the body and its lists of prompts are not counted
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.split(b'"', 4 * (most + 1))  # a string with its key has four quotes
    outside_strings = b"".join(parts[::2])
    containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    if max(containers, len(parts) // 4) > most:
        raise ApiError(400, _too_many("The body", limit))


def _too_many(subject: str, limit: int) -> str:
    return f"{subject} holds over {limit:,} JSON values; send fewer or raise --max-body-items."


def _check_items(body: Any, limit: int) -> None:
    """Validating a few megabytes of tiny values would hold up the event loop for seconds."""
    count = 0
    for field, value in body.items() if isinstance(body, dict) else ():
        is_prompts = field in _PROMPT_FIELDS and isinstance(value, list)
        if is_prompts and value and isinstance(value[0], int):
            continue
        pending = [None] * len(value) if is_prompts else [value]
        while pending:
            item = pending.pop()
            count += 1
            if count > limit:
                raise ApiError(400, _too_many(f"With {field[:100]} the body", limit), field[:100])
            if isinstance(item, dict | list):
                pending += item.values() if isinstance(item, dict) else item


async def read_body(request: Request, limit: int) -> bytes:
    # A web page can post other types to this machine without the browser asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON; send `Content-Type: application/json`.")
    too_large = ApiError(
        413, f"The body is over {limit:,} bytes; send less, or raise --max-body-bytes."
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body's end.") from None
    return bytes(data)
