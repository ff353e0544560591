"""Reads parts of a large file that its owner may delete, replace or write over at any time."""

import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError

_MOST_BYTES_A_CALL = 1 << 30  # systems refuse or cut a read of 2 GiB
# Within `reading_once`: the descriptor, start and size of each read since the last drop.
_recent_reads: ContextVar[set[tuple[int, int, int]] | None] = ContextVar("reads", default=None)


class PinnedFile:
    """A file as it was when this was made.

    It stays open from the first read on, so deleting or replacing it changes nothing. Bytes are
    copied out, since a mapping of a file that shrinks kills the process. A read after the file was
    written to is an error. The object can be sent to another process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._host = socket.gethostname()
        with self._explained():
            self._status = path.stat()
        self.size = self._status.st_size
        # Differs for other contents, also after a rename or a copy that keeps the times.
        times = self._status.st_mtime_ns, self._status.st_ctime_ns
        self.stamp = f"{path.resolve()} {self.size} {times}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        return self.read_rows(start, size, [0]).ravel()

    def read_rows(self, start: int, row_bytes: int, rows: Sequence[int]) -> NDArray[np.uint8]:
        """[rows, row_bytes] of the table at `start`. Consecutive rows are read together."""
        found = np.empty((len(rows), row_bytes), np.uint8)
        firsts = [at for at in range(len(rows)) if not at or rows[at] != rows[at - 1] + 1]
        with self._explained():
            descriptor = self._open()
            for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=False):
                self._fill(descriptor, found[first:end].ravel(), start + rows[first] * row_bytes)
            if has_changed(descriptor, self._status):
                raise changed(self.path)
        return found

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            if socket.gethostname() != self._host and status.st_size == self.size:
                self._status = status  # another machine's copy has its own times
        return self._descriptor

    def _fill(self, descriptor: int, target: NDArray[np.uint8], start: int) -> None:
        if (reads := _recent_reads.get()) is not None and len(target):
            reads.add((descriptor, start, len(target)))
        while len(target):
            count = os.preadv(descriptor, [target[:_MOST_BYTES_A_CALL].data], start)
            if not count:
                raise changed(self.path)
            target, start = target[count:], start + count

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror
            raise ModelError(f"Cannot read {self.path} ({reason}); check the path.") from None


def has_changed(descriptor: int, before: os.stat_result) -> bool:
    """Whether an open file has been written to. Deleting or renaming it does not count."""
    now = os.fstat(descriptor)
    return (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)


def changed(path: Path) -> ModelError:
    return ModelError(f"{path} was written over while it was in use; load the model again.")


@contextmanager
def reading_once() -> Iterator[Callable[[], None]]:
    """For a task whose reads nobody will repeat. Yields a function to call after each step.

    It lets the system drop its copy of what the step before has read, unless this one read it too.
    """
    recent: set[tuple[int, int, int]] = set()
    earlier: set[tuple[int, int, int]] = set()

    def end_step() -> None:
        for descriptor, start, size in earlier - recent:
            with suppress(AttributeError, OSError):  # macOS has no such advice
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)
        earlier.clear()
        earlier.update(recent)
        recent.clear()

    token = _recent_reads.set(recent)
    try:
        yield end_step
        end_step()
    finally:
        _recent_reads.reset(token)
