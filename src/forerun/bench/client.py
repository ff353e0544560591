"""Streams from any OpenAI server, and notes when each chunk comes."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any

from forerun.errors import ForerunError, first_line

Json = dict[str, Any]

_DRAFT_COUNTER = re.compile(
    rb"^vllm:spec_decode_num_(drafts|draft_tokens|accepted_tokens)_total(?:\{.*\})? ([\d.e+]+)$",
    re.M,
)
_MOST_METRICS_BYTES = 2**24


@dataclass
class Trace:
    """The timings and text of one streamed request. Times are in seconds since it was sent."""

    arrivals: list[float] = field(default_factory=list)  # of the chunks that held tokens
    text: str = ""
    usage: Json = field(default_factory=dict)
    error: str | None = None
    sent: float = 0.0  # by time.perf_counter

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def prompt_tokens(self) -> int:
        return int(self.usage.get("prompt_tokens") or 0)


@dataclass(frozen=True)
class Remote:
    """A server's address, and what is needed to ask it."""

    base_url: str
    api_key: str | None = None
    timeout: float = 600.0  # of silence
    headers: Mapping[str, str] = field(default_factory=dict)

    def first_model(self, patience: float = 0.0) -> tuple[str, str]:
        """The first listed model's name in requests, and where it was loaded from.

        Tries for `patience` seconds.
        """
        deadline = time.monotonic() + patience
        while True:
            try:
                with self._open("/v1/models", None) as response:
                    model = json.load(response)["data"][0]
                return str(model["id"]), str(model.get("root") or model["id"])
            except _FAILURES as error:
                if time.monotonic() >= deadline:
                    raise ForerunError(
                        f"Cannot list the models at {self.base_url} ({_reason(error)}); check the "
                        "address and the key."
                    ) from None
            time.sleep(0.5)

    def draft_counters(self) -> dict[str, float]:
        """The server's drafts, draft_tokens and accepted_tokens; none if it does not give them."""
        counters: dict[str, float] = {}
        try:
            with self._open("/metrics", None) as response:
                for name, value in _DRAFT_COUNTER.findall(response.read(_MOST_METRICS_BYTES)):
                    counters[name.decode()] = counters.get(name.decode(), 0) + float(value)
        except _FAILURES:
            return {}
        return counters

    def stream(self, path: str, body: Json) -> Trace:
        trace = Trace(sent=time.perf_counter())
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            with self._open(path, body) as response:
                for event in _events(response):
                    _record(trace, event, time.perf_counter() - trace.sent)
            if not trace.arrivals:
                raise ValueError("the stream held no tokens")
        except _FAILURES as error:
            trace.error = _reason(error)
        return trace

    def _open(self, path: str, body: Json | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = self.base_url.rstrip("/").removesuffix("/v1") + path
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        for name, value in {**key, **self.headers}.items():
            request.add_unredirected_header(name, value)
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
