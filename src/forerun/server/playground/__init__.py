"""Serves the playground, whose files lie beside this one. The page itself needs no key."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/playground.js": ("playground.js", "text/javascript"),
}
_HEADERS = {
    # Even if text did become markup, it could run nothing and reach nothing.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _route(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files(__name__).joinpath(name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send


router = APIRouter(include_in_schema=False)
for _path, _file in _FILES.items():
    router.get(_path)(_route(*_file))
