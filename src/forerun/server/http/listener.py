"""The server's socket: a port or a Unix socket, which is held from before the model loads."""

import errno
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forerun.config.server import ServerConfig
from forerun.errors import OptionError, first_line
from forerun.utils.log import logger


@contextmanager
def reserve(config: ServerConfig) -> Iterator[socket.socket]:
    """Binds the server's socket. It does not listen yet, so probes see "not ready"."""
    _check_tls(config)
    path = Path(config.uds) if config.uds else None
    with _bind_path(path) if path else _bind_port(config.host, config.port) as listener:
        try:
            yield listener
        finally:
            if path:
                path.unlink(missing_ok=True)


def is_loopback(listener: socket.socket) -> bool:
    if listener.family == socket.AF_UNIX:
        return False
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def announce(listener: socket.socket, config: ServerConfig) -> None:
    if config.uds:
        logger.info("Serving at %s to those who may write to that socket.", config.uds)
        return
    host, port = listener.getsockname()[:2]
    scheme = "https" if config.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if is_loopback(listener):
        logger.info(
            "Serving at %s to this machine alone. To serve others, add --host 0.0.0.0 and "
            "--api-key.",
            url,
        )
    elif config.api_key:
        logger.info("Serving at %s to clients with the key.", url)
    else:
        logger.warning("Serving at %s to anyone who can reach it; consider --api-key.", url)


def _bind_path(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that was killed
        listener.bind(str(path))
    except OSError as error:
        listener.close()
        raise OptionError(f"Cannot listen on {path} ({first_line(error)}); check --uds.") from None
    return listener


def _bind_port(host: str, port: int) -> socket.socket:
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
    try:
        context.set_ciphers(config.ssl_ciphers or "DEFAULT")
    except ssl.SSLError:
        raise OptionError("ssl_ciphers selects no cipher; see `openssl ciphers`.") from None
