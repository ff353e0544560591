"""The server's life: check what can fail, load the model, serve, drain."""

import asyncio
import errno
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from forerun.checkpoints.chat_template import read_template
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.distributed.cluster import require_ray
from forerun.errors import OptionError, first_line
from forerun.server.app import build_app, load_llm
from forerun.utils.log import logger

# After the drain has been cut short: for the last step to end, and its errors to be sent.
_GRACE_SECONDS = 5


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    template = read_template(config.chat_template) if config.chat_template else None
    _check_tls(config)
    start = _one_engine if engine_config.data_parallel_size == 1 else _replicas
    with (
        _reserve(config.host, config.port) as listener,
        start(engine_config, config, template) as served,
    ):
        # uvicorn raises the signal again after draining, which would make the exit a failure.
        signal.signal(signal.SIGTERM, lambda *_: None)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _Server(served, config).run([listener])


class _Served(NamedTuple):
    app: ASGIApp
    fail_open_requests: Callable[[], None]


@contextmanager
def _one_engine(
    engine_config: EngineConfig, config: ServerConfig, template: str | None
) -> Iterator[_Served]:
    llm = load_llm(engine_config, template)
    try:
        yield _Served(build_app(llm, config), partial(llm.engine_client.stop, wait=False))
    finally:
        llm.shutdown()


@contextmanager
def _replicas(
    engine_config: EngineConfig, config: ServerConfig, template: str | None
) -> Iterator[_Served]:
    require_ray()
    from forerun.server.replicas.deployment import deploy

    with deploy(engine_config, config, template) as front:
        yield _Served(front, front.stop_engines)


class _Server(uvicorn.Server):
    def __init__(self, served: _Served, options: ServerConfig) -> None:
        self._served = served
        self._options = options
        logging.getLogger("uvicorn").handlers = logger.handlers
        super().__init__(
            uvicorn.Config(
                served.app,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level=options.uvicorn_log_level,
                access_log=not options.disable_uvicorn_access_log,
                timeout_graceful_shutdown=int(options.shutdown_timeout) + _GRACE_SECONDS,
                ssl_certfile=options.ssl_certfile,
                ssl_keyfile=options.ssl_keyfile,
                ssl_ca_certs=options.ssl_ca_certs,
                ssl_cert_reqs=options.ssl_cert_reqs,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            _announce(listener, self._options)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get an error, rather than a cut connection."""
        cut_short = self._served.fail_open_requests
        asyncio.get_running_loop().call_later(self._options.shutdown_timeout, cut_short)
        await super().shutdown(sockets)


def _announce(listener: socket.socket, config: ServerConfig) -> None:
    host, port = listener.getsockname()[:2]
    scheme = "https" if config.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if ipaddress.ip_address(host).is_loopback:
        logger.info(
            "Serving at %s to this machine alone. To serve others, add --host 0.0.0.0 and "
            "--api-key.",
            url,
        )
    elif config.api_key:
        logger.info("Serving at %s to clients with the key.", url)
    else:
        logger.warning("Serving at %s to anyone who can reach it; consider --api-key.", url)


def _reserve(host: str, port: int) -> socket.socket:
    """Holds the port while the model loads. It does not listen yet, so probes see "not ready"."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Clients try both of localhost's addresses, or only the IPv4 one.
        family, kind, protocol, _, address = min(found, key=lambda e: e[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        # On for the bind, so that a restart need not wait; then off, so that no one else binds.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} of {host} is in use; stop what holds it, or choose another --port."
            ) from None
        raise OptionError(
            f"Cannot listen on {host}, port {port} ({first_line(error)}); check --host and --port."
        ) from None
    return listener


def _check_tls(config: ServerConfig) -> None:
    if not config.ssl_certfile:
        return
    files = [config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs]
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        raise OptionError(
            f"Cannot use {', '.join(filter(None, files))} for TLS ({first_line(error)}); give PEM "
            "files, and a key that has no password."
        ) from None
