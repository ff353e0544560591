"""How each protocol frames its streams and its errors.

It follows from the path alone, so the guard and the replicas' front can refuse in the right shape.
"""

import json
import re
from collections.abc import Iterable, Iterator

from fastapi import Request, Response
from starlette.types import Scope

from forerun.server.http.api_error import ApiError, as_api_error
from forerun.server.http.encoding import Json, event_pieces

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class WireFormat:
    """The framing of OpenAI's completions and chat, from which the others differ."""

    names_events = False  # each event's `type` is also in an `event:` line
    ending = b"data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def error_event(self, error: ApiError, number: int) -> Json:
        """The event that reports a failure in a stream, after `number` other events."""
        return self.error_body(error)

    def pieces(self, events: Iterable[Json]) -> Iterator[bytes]:
        return event_pieces(events, self.names_events)

    def last_events(self, events: Iterable[Json], tail: bytes) -> bytes:
        """The end of a failed stream. `tail` is the end of what it has sent."""
        separator = b"" if tail.endswith(b"\n\n") else b"\n\n"
        return b"".join([separator, *self.pieces(events), self.ending])


class InfillFormat(WireFormat):
    """The framing of llama.cpp's own routes."""

    ending = b""


class ResponsesFormat(WireFormat):
    """The framing of OpenAI's Responses."""

    names_events = True
    ending = b""

    def error_event(self, error: ApiError, number: int) -> Json:
        # OpenAI's types have these fields at the top, and its client raises on the nested ones.
        detail: Json = error.body()["error"] | {"code": str(error.code)}
        return detail | {"type": "error", "error": detail, "sequence_number": number}


class AnthropicFormat(WireFormat):
    """The framing of Anthropic's Messages."""

    names_events = True
    ending = b""

    def error_body(self, error: ApiError) -> Json:
        kind = _ANTHROPIC_ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


_FORMATS = {
    "/v1/messages": AnthropicFormat(),
    "/v1/responses": ResponsesFormat(),
    "/infill": InfillFormat(),
}
# A proxy's root path may come first.
_ROUTE = re.compile(f"({'|'.join(_FORMATS)})(?=/|$)")


def wire_format(path: str) -> WireFormat:
    routes = _ROUTE.findall(path)
    return _FORMATS[routes[-1]] if routes else WireFormat()


def error_response(error: ApiError, scope: Scope) -> Response:
    body = wire_format(scope["path"]).error_body(error)
    return Response(json.dumps(body), error.status, error.headers, "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(as_api_error(error), request.scope)
