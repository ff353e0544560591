"""Writes files that are either whole or absent, whenever the process stops."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

_SHARED_PARTIALS = "*." + "[0-9a-f]" * 12 + ".partial"


@contextmanager
def atomic_write(path: Path, *, shared: bool = False, synced: bool = True) -> Iterator[Path]:
    """Yields a path to write to, whose file then takes the place of `path`.

    Write into that file itself: a library that saves through a temporary file of its own would
    leave it behind. A killed process leaves a .partial file, which the next write clears.

    If `shared`, several processes may write at once, so each has its own, and the next write
    clears the whole folder of abandoned ones. Unless `synced`, a power cut may damage the file.
    """
    with scratch_file(path, shared) as partial:
        yield partial
        if synced:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def scratch_file(path: Path, shared: bool = True) -> Iterator[Path]:
    """Yields a .partial file's path beside `path`, and deletes that file afterwards."""
    own = f".{os.urandom(6).hex()}" if shared else ""
    partial = path.with_name(f"{path.name}{own}.partial")
    if shared:
        remove_abandoned(path.parent)
    with locked(partial, waits=True) if shared else nullcontext():
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Deletes the partial files of shared writes whose processes have died."""
    for partial in folder.glob(_SHARED_PARTIALS):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextmanager
def locked(path: Path, waits: bool = False) -> Iterator[IO[bytes]]:
    """Opens or creates a file, for reading and appending, with a lock that ends with the process.

    Unless it `waits`, it raises BlockingIOError if another holds the lock. A holder may delete
    the file.
    """
    while True:
        with path.open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:  # some network file systems have no locks
                pass
            if is_at(file, path):
                yield file
                return


def is_at(file: IO[bytes], path: Path) -> bool:
    """Whether the path leads to this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False
