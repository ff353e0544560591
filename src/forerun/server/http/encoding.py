"""JSON and server-sent events as bytes, made in pieces.

Python's encoder holds the GIL for a whole call, which for a large reply would stop every other
thread for seconds. So a large value is taken apart, and the encoder is given a part at a time.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]

PIECE_BYTES = 2**16
# For one call of the encoder: about a millisecond's work.
_MOST_VALUES = 2**12
_SLICE_ITEMS = 128

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
# Some clients split a stream into lines at these too. JSON escapes the other line breaks itself.
_LINE_BREAKS = [(chr(code), f"\\u{code:04x}") for code in (0x85, 0x2028, 0x2029)]


def json_pieces(value: Json) -> list[bytes]:
    return list(_pieces(_fragments(value)))


def event_pieces(events: Iterable[Json], is_named: bool = False) -> Iterator[bytes]:
    """Encodes server-sent events in pieces of bounded size. A piece may end inside an event.

    If `is_named`, each event's `type` is also its name.
    """
    return _pieces(fragment for event in events for fragment in _event_fragments(event, is_named))


def _event_fragments(event: Json, is_named: bool) -> Iterator[str]:
    yield f"event: {event['type']}\ndata: " if is_named else "data: "
    for text in _fragments(event):
        for character, escaped in _LINE_BREAKS:
            text = text.replace(character, escaped)
        yield text
    yield "\n\n"


def _pieces(fragments: Iterable[str]) -> Iterator[bytes]:
    pending = bytearray()
    for fragment in fragments:
        pending += fragment.encode()
        while len(pending) >= PIECE_BYTES:
            yield bytes(pending[:PIECE_BYTES])
            del pending[:PIECE_BYTES]
    if pending:
        yield bytes(pending)


def _fragments(value: Any) -> Iterator[str]:
    if _is_small(value):
        yield _encode(value)
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{_encode(str(key))}:"
            yield from _fragments(item)
        yield "}"
    else:
        for start in range(0, len(value), _SLICE_ITEMS):
            items = value[start : start + _SLICE_ITEMS]
            if _is_small(items):
                yield ("," if start else "[") + _encode(items)[1:-1]
                continue
            for place, item in enumerate(items, start):
                yield "," if place else "["
                yield from _fragments(item)
        yield "]"


def _is_small(value: Any) -> bool:
    """Whether it cannot be taken apart, or need not be. A value counts as 64 characters do."""
    pending, count = [value] if isinstance(value, (dict, list)) else [], 0
    while pending:
        container = pending.pop()
        count += len(container)
        if count > _MOST_VALUES:
            return False
        for item in container.values() if isinstance(container, dict) else container:
            if isinstance(item, str):
                count += len(item) >> 6
            elif isinstance(item, (dict, list)):
                pending.append(item)
    return count <= _MOST_VALUES
