"""Who may use the server: API keys, and the names that it answers to."""

import hashlib
import hmac
import ipaddress
import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from forerun.server.http.api_error import ApiError

# Browsers never ask DNS for these.
_LOCAL_NAMES = ("localhost", "*.localhost")
_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)


def check_key(headers: Headers, keys: list[str] | None) -> str:
    """Refuses a request without a valid API key.

    Returns a label that is the same for all requests with this key, and for no others.
    """
    if not keys:
        return "no key"
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients use the second header, and may have a key for somewhere else in either.
    for sent in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        given = sent.strip().encode("latin-1")
        matches = [hmac.compare_digest(given, key.encode(errors="surrogateescape")) for key in keys]
        if any(matches):
            return f"key {hashlib.sha256(given).hexdigest()}"
    raise ApiError(
        401,
        "The API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key`.",
        headers={"WWW-Authenticate": "Bearer"},
    )


def check_host(headers: Headers, allowed: list[str]) -> None:
    """Refuses a request whose Host header is not allowed.

    A web page can reach a private server by pointing its own name at the server's address (DNS
    rebinding). Its requests then carry that name. An address cannot be rebound, so every address
    passes, and so does every port, since tunnels change it.
    """
    host = headers.get("host") or "localhost"  # only clients that are not browsers send none
    if parts := _HOST.fullmatch(host.lower()):
        name = parts["name"] or parts["address"]
        if _is_address(name) or any(fnmatchcase(name, each) for each in (*_LOCAL_NAMES, *allowed)):
            return
    raise ApiError(
        403,
        f"This server does not answer to the host {host[:200]!r}; use its address, or start it "
        "with that name in --allowed-hosts.",
    )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
