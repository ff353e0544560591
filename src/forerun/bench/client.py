"""Streams from any OpenAI server, and notes when each chunk comes."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any

from forerun.errors import ForerunError, first_line

Json = dict[str, Any]


@dataclass
class Trace:
    """One request. Times are in seconds since it was sent."""

    arrivals: list[float] = field(default_factory=list)  # of the chunks that held tokens
    text: str = ""
    usage: Json = field(default_factory=dict)
    error: str | None = None

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))


@dataclass(frozen=True)
class Remote:
    base_url: str
    api_key: str | None = None
    timeout: float = 600.0  # of silence

    def first_model(self) -> str:
        try:
            with self._open("/v1/models", None) as response:
                return str(json.load(response)["data"][0]["id"])
        except _FAILURES as error:
            raise ForerunError(
                f"Cannot list the models at {self.base_url} ({_reason(error)}); check the address "
                "and the key."
            ) from None

    def stream(self, path: str, body: Json) -> Trace:
        trace, sent = Trace(), time.perf_counter()
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            with self._open(path, body) as response:
                for event in _events(response):
                    _record(trace, event, time.perf_counter() - sent)
            if not trace.arrivals:
                raise ValueError("the stream held no tokens")
        except _FAILURES as error:
            trace.error = _reason(error)
        return trace

    def _open(self, path: str, body: Json | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = self.base_url.rstrip("/").removesuffix("/v1") + path
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        return urllib.request.urlopen(request, timeout=self.timeout)


# From the network, or from a reply that does not have OpenAI's shape.
_FAILURES = (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError)


def _reason(error: Exception) -> str:
    if not isinstance(error, urllib.error.HTTPError):
        return first_line(getattr(error, "reason", error))
    try:
        return f"status {error.code}: {json.load(error)['error']['message'][:300].rstrip('.')}"
    except _FAILURES:
        return f"status {error.code}"


def _events(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        if line.startswith(b"data:"):
            if (data := line[5:].strip()) == b"[DONE]":
                return
            yield json.loads(data)
    raise ValueError("the stream was cut short")


def _record(trace: Trace, event: Json, seconds: float) -> None:
    if error := event.get("error"):
        raise ValueError(error.get("message") if isinstance(error, dict) else error)
    trace.usage = event.get("usage") or trace.usage
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        thinks = delta.get("reasoning") or delta.get("reasoning_content")
        if text or thinks or (choice.get("finish_reason") and not trace.arrivals):
            trace.text += text
            trace.arrivals.append(seconds)
