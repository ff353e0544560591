"""What a request passes before any route or replica sees it: its host, its key and its upload."""

import re
import uuid

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.config.server import ServerConfig
from forerun.server.http.access import check_host, check_key
from forerun.server.http.api_error import ApiError
from forerun.server.http.uploads import Uploads
from forerun.server.http.wire_formats import error_response

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
# After these the rest of the body is not worth waiting for.
_CLOSING_STATUSES = (408, 503)


class RequestGuard:
    """An ASGI app in front of another, which gets each body whole, in one message."""

    def __init__(self, app: ASGIApp, config: ServerConfig, is_loopback: bool) -> None:
        self.uploads = Uploads(config)
        self._app = app
        self._config = config
        self._hosts = None
        if config.allowed_hosts or (is_loopback and not config.api_key):
            self._hosts = [config.host.lower(), *(config.allowed_hosts or ())]
        self._entry: ASGIApp = self._guard
        if config.allowed_origins:  # outermost, so that a page can read refusals too
            self._entry = CORSMiddleware(
                self._guard,
                allow_origins=config.allowed_origins,
                allow_methods=config.allowed_methods or ["*"],
                allow_headers=config.allowed_headers or ["*"],
                allow_credentials=config.allow_credentials,
                expose_headers=["Retry-After", "X-Request-Id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._config.enable_request_id_headers:
            send = _with_request_id(send, Headers(scope=scope).get("x-request-id", ""))
        await self._entry(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_head(headers)
            if scope["method"] != "POST":
                await self._app(scope, _replaying(b"", receive), send)
                return
            check_key(headers, self._config.api_key)  # before any of the body is read
            async with self.uploads.body(headers, receive) as body:
                await self._app(scope, _replaying(body, receive), send)
        except ApiError as error:
            response = error_response(error, scope)
            if error.status in _CLOSING_STATUSES:
                response.headers["Connection"] = "close"
            await response(scope, receive, send)

    def _check_head(self, headers: Headers) -> None:
        if len(headers) > (limit := self._config.h11_max_header_count):
            raise ApiError(
                431, f"There are over {limit} headers; send fewer or raise --h11-max-header-count."
            )
        if self._hosts is not None:
            check_host(headers, self._hosts)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


def _with_request_id(send: Send, given: str) -> Send:
    name = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
        await send(message)

    return send_with_id
