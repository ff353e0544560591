"""Writes files that are either whole or absent, whenever the process stops."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path, *, shared: bool = False, synced: bool = True) -> Iterator[Path]:
    """Yields a path to write to, whose file then takes the place of `path`.

    A killed process leaves a .partial file, which the next write reuses. If `shared`, several
    processes may write at once, so each has its own. Unless `synced`, a power cut may damage it.
    """
    own = f".{os.urandom(6).hex()}" if shared else ""
    partial = path.with_name(f"{path.name}{own}.partial")
    try:
        yield partial
        if synced:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
