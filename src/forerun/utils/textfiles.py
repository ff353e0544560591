"""Reads text files, in any of the encodings that the `json` module takes."""

import codecs
import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from forerun.errors import ForerunError

# Python's `open` leaves it in the text, and joining files with `cat` leaves it between lines.
BYTE_ORDER_MARK = "\ufeff"
# No text holds a NUL, so it stands for bytes that cannot be decoded, and keeps their place.
NOT_TEXT = "\0"
codecs.register_error("forerun.not_text", lambda error: (NOT_TEXT, error.end))


def open_text(file: IO[bytes]) -> IO[str]:
    """A seekable file as text, with every line ending turned into a newline."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "forerun.not_text")


def decode_text(data: bytes, name: str) -> str:
    text = open_text(io.BytesIO(data)).read()
    if NOT_TEXT in text:
        raise not_text(name, text.count("\n", 0, text.index(NOT_TEXT)) + 1)
    return text


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise unreadable(path, error) from None


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise not_json(str(path), getattr(error, "lineno", 1), error) from None
    if not isinstance(value, dict):
        raise ForerunError(f"{path} must hold one JSON object; restore or download it again.")
    return value


def unreadable(path: Path | str, error: OSError) -> ForerunError:
    return ForerunError(f"Cannot read {path} ({error.strerror}); check the path.")


def not_text(name: str, line: int) -> ForerunError:
    return ForerunError(f"{name}, line {line}, is not UTF-8 text; save it as UTF-8.")


def not_json(name: str, line: int, error: Exception) -> ForerunError:
    reason = getattr(error, "msg", "a value is too large or too deep")
    return ForerunError(f"{name}, line {line}, is not valid JSON ({reason}).")


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses an output before the long work, without touching a file that is already there."""
    if path.is_file() and any(given.exists() and given.samefile(path) for given in inputs):
        raise ForerunError(f"{path} is also the input, which would be lost; choose another file.")
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise ForerunError(f"Cannot write the file {path}; check its folder and permissions.")
