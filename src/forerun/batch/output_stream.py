"""A job's output to a pipe, a terminal or standard output, where nothing can be taken back."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from forerun.errors import ForerunError
from forerun.utils.atomic import is_at


class OutputStream:
    """Writes lines in input order. One that ends before its turn waits in a temporary file."""

    def __init__(self, file: IO[bytes], name: str, rows: int, waiting: IO[bytes]) -> None:
        self.name = name
        self._file = file
        self._waiting = waiting
        self._offsets = np.full(rows + 1, -1)  # in `waiting`, for each row that waits there
        self._next = 0

    @property
    def is_terminal(self) -> bool:
        return self._file.isatty()

    def add(self, row: int, line: bytes) -> None:
        if row != self._next:
            self._offsets[row] = self._waiting.seek(0, os.SEEK_END)
            self._waiting.write(line)
            return
        append_line(self._file, line, self.name)
        self._next += 1
        while self._offsets[self._next] >= 0:
            self._release(self._next)
            self._next += 1

    def release_all(self) -> None:
        """Writes the rows that still wait, for a job that ends early."""
        for row in np.flatnonzero(self._offsets >= 0):
            self._release(int(row))

    def _release(self, row: int) -> None:
        self._waiting.seek(self._offsets[row])
        self._offsets[row] = -1
        append_line(self._file, self._waiting.readline(), self.name)


def is_stream(path: Path | None) -> bool:
    """Whether the output is a stream, which cannot be resumed.

    A name for an open descriptor is one, even if the shell has redirected that to a file.
    """
    if path is None or _is_standard_output(path):
        return True
    names_descriptor = os.path.abspath(path).startswith(("/dev/fd/", "/dev/std", "/proc/"))
    return names_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def open_stream(path: Path | None, rows: int) -> Iterator[OutputStream]:
    with ExitStack() as stack:
        if path is None or _is_standard_output(path):
            # Unbuffered, as it already is under `python -u`.
            file, name = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer), "standard output"
        else:
            file, name = stack.enter_context(path.open("ab", buffering=0)), str(path)
        stream = OutputStream(file, name, rows, stack.enter_context(tempfile.TemporaryFile()))
        try:
            yield stream
        finally:
            with suppress(OSError, ForerunError):  # the cause of the early end is on its way
                stream.release_all()


def append_line(file: IO[bytes], line: bytes, name: str) -> None:
    """Writes the whole line to an unbuffered file or, if the disk fills up, none of it."""
    written = 0
    try:
        while written < len(line):
            written += file.write(line[written:]) or 0
    except BrokenPipeError:
        raise
    except OSError as error:
        with suppress(OSError):  # only a file can be cut
            file.truncate(file.tell() - written if written else file.seek(0, os.SEEK_END))
        raise ForerunError(f"Cannot write to {name} ({error.strerror}).") from None


def _is_standard_output(path: Path) -> bool:
    return str(path) in ("-", "/dev/stdout") or is_at(sys.stdout.buffer, path)
