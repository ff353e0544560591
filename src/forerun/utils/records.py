"""Splits a file into records: JSON Lines, the items of one JSON array, or lines of plain text."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from forerun.errors import ForerunError
from forerun.utils.textfiles import (
    BYTE_ORDER_MARK,
    NOT_TEXT,
    not_json,
    not_text,
    open_text,
    unreadable,
)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\["])')
_ARRAY_START = re.compile(r'\s*\[\s*[{\["\]]')
_GAP = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")
_DECODER = json.JSONDecoder()
# Well under Python's recursion limit, so that whatever is read can also be written.
_DEEPEST = 500


class Record(NamedTuple):
    """One value of a file, or the fault that kept it from being read."""

    place: str  # for messages: the file and line
    value: Any  # with a fault, the text that could not be read
    fault: ForerunError | None = None


class RecordFile:
    """An open file whose records can be gone through many times, one pass at a time.

    JSON Lines are read one by one, and a malformed line is a record with a fault. An array's text
    is held whole, and a fault in it is raised, since nothing tells where its next item starts.
    """

    def __init__(self, text: IO[str], name: str, may_be_plain: bool) -> None:
        self.name = name
        self._text = text
        self._may_be_plain = may_be_plain

    def __iter__(self) -> Iterator[Record]:
        self._text.seek(0)
        start = self._text.read(4096)
        if self._may_be_plain and not _JSON_START.match(start):
            return self._plain_lines()
        if _ARRAY_START.match(start) and not self._has_a_list_a_line():
            return self._items()
        return (record for block in _blocks(self._lines()) for record in self._values(*block))

    def _lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            if not _GAP.fullmatch(line):
                yield number, line.lstrip(BYTE_ORDER_MARK)

    def _has_a_list_a_line(self) -> bool:
        lines = [line for _, line in islice(self._lines(), 2)]
        return len(lines) == 2 and _is_whole(lines[0])

    def _plain_lines(self) -> Iterator[Record]:
        for number, line in self._lines():
            fault = not_text(self.name, number) if NOT_TEXT in line else None
            yield Record(f"{self.name}, line {number}", line.strip(), fault)

    def _values(self, number: int, text: str) -> list[Record]:
        """The records of one block of lines.

        A block has several values where files without a last newline were joined.
        """
        place, records, position = f"{self.name}, line {number}", [], 0
        if NOT_TEXT in text:
            return [Record(place, text.strip(), not_text(self.name, number))]
        try:
            while (position := _past_gap(text, position)) < len(text):
                value, position = _decode(text, position)
                records.append(Record(place, value))
        except (ValueError, RecursionError) as error:
            return [Record(place, text.strip(), not_json(self.name, number, error))]
        return records

    def _items(self) -> Iterator[Record]:
        self._text.seek(0)
        text = self._text.read()
        if NOT_TEXT in text:
            raise not_text(self.name, text.count("\n", 0, text.index(NOT_TEXT)) + 1)
        line, counted, item = 1, 0, 0
        position = _past_gap(text, text.index("[") + 1)
        try:
            while not text.startswith("]", position):
                line, counted = line + text.count("\n", counted, position), position
                value, end = _decode(text, position)
                yield Record(f"{self.name}, line {line}, item {(item := item + 1)}", value)
                position = _past_gap(text, end)
                if not text.startswith((",", "]"), position):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
                position = _past_gap(text, position + (text[position] == ","))
            if (position := _past_gap(text, position + 1)) < len(text):
                raise json.JSONDecodeError("Extra data", text, position)
        except (ValueError, RecursionError) as error:
            raise not_json(self.name, getattr(error, "lineno", line), error) from None


@contextmanager
def open_records(
    path: str, plain_text: bool = False, name: str | None = None
) -> Iterator[RecordFile]:
    """Opens a file of records.

    The path "-" is standard input. With `plain_text`, a file need not be JSON.
    """
    name = name or ("Standard input" if path == "-" else path)
    suffix = PurePath(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise ForerunError(f"{path} is a table; save its rows as JSON Lines.")
    with ExitStack() as stack:
        try:
            file: IO[bytes] = (
                sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            )
            if path == "-" or not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            text = stack.enter_context(open_text(file))
        except OSError as error:
            raise unreadable(name, error) from None
        yield RecordFile(text, name, plain_text and suffix not in _JSON_SUFFIXES)


def _blocks(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Groups numbered lines into the texts of whole values.

    A line stands alone, unless it is incomplete: then it takes the indented lines
    and the closing bracket
    that follow it, as `jq` prints an object.
    """
    first, indent = 0, 0
    block: list[str] = []
    for number, line in lines:
        text = line.lstrip()
        follows = len(line) - len(text) > indent or text[0] in "}]"
        if not (block and follows and (len(block) > 1 or not _is_whole(block[0]))):
            if block:
                yield first, "".join(block)
            first, indent, block = number, len(line) - len(text), []
        block.append(line)
    if block:
        yield first, "".join(block)


def _decode(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, and its end."""
    value, end = _DECODER.raw_decode(text, start)
    if text.count("[", start, end) + text.count("{", start, end) > _DEEPEST:
        level = [value]
        for _ in range(_DEEPEST):
            groups = (each.values() if isinstance(each, dict) else each for each in level)
            nested = (group for group in groups if isinstance(group, list | ValuesView))
            level = [item for group in nested for item in group]
        if level:
            raise RecursionError
    return value, end


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _past_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position
