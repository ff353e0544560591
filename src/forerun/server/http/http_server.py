"""The server's life: check what can fail, load the model, serve, drain."""

import asyncio
import logging
import math
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp

from forerun.checkpoints.chat_template import read_template
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.distributed.cluster import require_ray
from forerun.server.app import build_app, start_engine
from forerun.server.http.connections import Connections, affordable_connections
from forerun.server.http.listener import announce, is_loopback, reserve
from forerun.server.http.request_guard import RequestGuard
from forerun.server.protocols.served_model import check_adapters
from forerun.server.workers import shorten_pauses
from forerun.utils.log import logger

# After the drain has been cut short: for the last step to end, and its errors to be sent.
_GRACE_SECONDS = 5
_BACKLOG = 4096


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    if config.chat_template:
        read_template(config.chat_template)
    check_adapters(engine_config, config)
    start = _one_engine if engine_config.data_parallel_size == 1 else _replicas
    with reserve(config) as listener, start(engine_config, config) as served:
        shorten_pauses()
        config.max_connections = affordable_connections(config.max_connections)
        logging.getLogger("uvicorn").handlers = logger.handlers
        if paths := config.disable_access_log_for_endpoints:
            logging.getLogger("uvicorn.access").addFilter(_leaving_out(paths))
        # uvicorn raises the signal again after draining, which would make the exit a failure.
        signal.signal(signal.SIGTERM, lambda *_: None)
        HttpServer(served, config, listener).run()
        if error := served.fatal_error():
            raise error


class ServedApp(NamedTuple):
    """The ASGI app to serve, and how to fail its open requests when the drain ends."""

    app: ASGIApp
    fail_open_requests: Callable[[], None]
    fatal_error: Callable[[], Exception | None] = lambda: None  # one that ends the server


@contextmanager
def _one_engine(engine_config: EngineConfig, config: ServerConfig) -> Iterator[ServedApp]:
    client = start_engine(engine_config)
    try:
        app = build_app(client, config)
        yield ServedApp(app, app.state.service.fail_open_calls, lambda: client.device_error)
    finally:
        client.stop()


@contextmanager
def _replicas(engine_config: EngineConfig, config: ServerConfig) -> Iterator[ServedApp]:
    require_ray()
    from forerun.server.replicas.deployment import deploy

    with deploy(engine_config, config) as front:
        yield ServedApp(front, front.stop_engines)


class HttpServer(uvicorn.Server):
    """A uvicorn server that speaks HTTP on the connections that `Connections` accepts."""

    def __init__(self, served: ServedApp, options: ServerConfig, listener: socket.socket) -> None:
        self._served = served
        self._options = options
        self._listener = listener
        self._guard = RequestGuard(served.app, options, is_loopback(listener))
        self._connections = Connections(options)
        ciphers: dict[str, Any] = (
            {"ssl_ciphers": options.ssl_ciphers} if options.ssl_ciphers else {}
        )
        super().__init__(
            uvicorn.Config(
                partial(self._connections.serve, self._guard),
                interface="asgi3",
                loop="asyncio",
                http="h11",
                lifespan="off",
                ws="none",
                log_config=None,
                log_level=options.uvicorn_log_level,
                access_log=not options.disable_uvicorn_access_log,
                h11_max_incomplete_event_size=options.h11_max_incomplete_event_size,
                # At uvicorn's own 5 s, a connection closes just as httpx uses it again.
                timeout_keep_alive=math.ceil(options.receive_timeout),
                timeout_graceful_shutdown=int(options.shutdown_timeout) + 2 * _GRACE_SECONDS,
                ssl_certfile=options.ssl_certfile,
                ssl_keyfile=options.ssl_keyfile,
                ssl_ca_certs=options.ssl_ca_certs,
                ssl_cert_reqs=options.ssl_cert_reqs,
                **ciphers,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.setblocking(False)
        self._listener.listen(_BACKLOG)
        self._accepting = asyncio.ensure_future(
            self._connections.accept(self._listener, self.config, self.server_state)
        )
        announce(self._listener, self._options)
        await super().startup([])

    async def on_tick(self, counter: int) -> bool:
        """Whether to exit. Only a new process can use a lost device, so its supervisor must see."""
        return await super().on_tick(counter) or self._served.fatal_error() is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops accepting, and drains the open requests.

        Requests that outlast the drain get an error, rather than a cut connection.
        """
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        seconds, loop = self._options.shutdown_timeout, asyncio.get_running_loop()
        self._guard.uploads.drain(seconds)
        loop.call_later(seconds, self._served.fail_open_requests)
        loop.call_later(seconds + _GRACE_SECONDS, self._connections.abort_all)
        await super().shutdown([self._listener])


def _leaving_out(paths: str) -> Callable[[logging.LogRecord], bool]:
    """A filter for uvicorn's access log, whose third argument is the path with its query."""
    hidden = {path.strip() for path in paths.split(",")}

    def is_kept(record: logging.LogRecord) -> bool:
        arguments: Any = record.args
        return arguments[2].partition("?")[0] not in hidden

    return is_kept
