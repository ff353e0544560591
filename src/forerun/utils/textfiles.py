"""Reads text and JSON files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError

# Python's `open` leaves it in the text, and joining files with `cat` leaves it between lines.
BYTE_ORDER_MARK = "\ufeff"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_VALUE_START = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")
_ITEM_START = re.compile(r"[^\s,]")


def decode_text(data: bytes, name: str) -> str:
    """The text, with every line ending turned into a newline."""
    encoding = next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        kind = encoding.removesuffix("-sig").upper()
        raise ForerunError(f"{name}, line {line}, is not {kind} text; save it as UTF-8.") from None
    if "\0" in text:
        raise ForerunError(f"{name} holds NUL bytes, so it is not text; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ForerunError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    return decode_text(data, str(path))


def _json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line that it starts on, however the values are laid out."""
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while True:
        if not (found := _VALUE_START.search(text, position)):
            return
        line += text.count("\n", position, found.start())
        position = found.start()
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            reason = getattr(error, "msg", "a value is too large or too deep")
            raise ForerunError(f"{name}, line {where}, is not valid JSON ({reason}).") from None
        yield line, value
        line += text.count("\n", position, end)
        position = end


def read_json_object(path: Path) -> dict[str, Any]:
    values = [value for _, value in _json_values(read_text(path), str(path))]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise ForerunError(f"{path} must hold one JSON object; restore or download it again.")
    return values[0]


def parse_records(text: str, name: str) -> list[tuple[str, Any]]:
    """The records of JSON Lines text or of one JSON array, each with its place for messages."""
    values = list(_json_values(text, name))
    if len(values) == 1 and isinstance(values[0][1], list):
        items = enumerate(zip(_item_lines(text), values[0][1], strict=True), 1)
        return [(f"{name}, line {line}, item {number}", item) for number, (line, item) in items]
    return [(f"{name}, line {line}", value) for line, value in values]


def _item_lines(text: str) -> Iterator[int]:
    """Where each item starts, in text that is known to be one JSON array."""
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, text.index("[") + 1
    while (found := _ITEM_START.search(text, end)) and found[0] != "]":
        line += text.count("\n", counted, found.start())
        counted = found.start()
        yield line
        _, end = decoder.raw_decode(text, counted)


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """For finding out before the long work, without touching a file that is already there."""
    if path.exists() and any(given.exists() and given.samefile(path) for given in inputs):
        raise ForerunError(f"{path} is also the input, which would be lost; choose another file.")
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise ForerunError(f"Cannot write the file {path}; check its folder and permissions.")
