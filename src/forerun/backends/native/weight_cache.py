"""Packed weights on disk. A model is packed once, and every process maps that one copy.

An entry is the packed bytes followed by their checksum, and is never written to again. It is not
synced either, since loading would wait for the disk. Instead a note beside it says for which run of
the system it is known to be sound. So it is hashed once after a boot, when it has to be read anyway
and a power cut may have damaged it, and otherwise only if it was touched.

Only its owner may read the cache. Who may read a checkpoint depends on every folder above it, so
no wider mode is sure to be as narrow.
"""

import fcntl
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.backends.native import machine
from forerun.errors import OptionError, first_line
from forerun.utils.atomic import atomic_write, locked, remove_abandoned
from forerun.utils.cache_folder import cache_root
from forerun.utils.log import logger
from forerun.utils.pinned_file import changed, has_changed

_SUFFIX = ".packed-v2"
_NOTE_SUFFIX = ".checked"
_DEFAULT_LIMIT_GB = 50
_CHECKSUM_BYTES = 16
_SPARE_DISK_BYTES = 1 << 30

Bytes = NDArray[np.uint8]
# Fills zeroed memory, and yields each part of it, from first to last, when that part is final.
Packer = Callable[[Bytes], Iterator[Bytes]]


class MappedEntry:
    """An entry's packed bytes, mapped read-only. It is not evicted while they are in use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self._status = status = os.fstat(self._descriptor)
        self.size = status.st_size - _CHECKSUM_BYTES
        if self.size > 0:
            self.pages = machine.map_file(self._descriptor, status.st_size, mmap.ACCESS_READ)
            self.memory = np.frombuffer(self.pages, np.uint8, self.size)
        fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        self.note = f"{machine.boot_id()} {fields} {status.st_ctime_ns}".encode()

    def matches_its_checksum(self, key: str) -> bool:
        checksum = xxhash.xxh3_128(key.encode())
        checksum.update(self.memory.data)
        return checksum.digest() == self.pages[self.size :]

    def check_unchanged(self) -> None:
        """Refuses to go on after another program has written into the entry."""
        if has_changed(self._descriptor, self._status):
            raise changed(self._path)


class WeightCache:
    """A folder of packed weights, with a size limit and least-recently-used eviction."""

    def __init__(self) -> None:
        self._folder = cache_root() / "weights"
        self._given_limit = _given_limit()
        self._limit = _DEFAULT_LIMIT_GB * 10**9 if self._given_limit is None else self._given_limit

    def obstacle(self, size: int) -> str | None:
        """Why an entry that a model cannot run without has no room here, if it has none."""
        if self._given_limit is not None and size + _CHECKSUM_BYTES > self._given_limit:
            return "a higher FORERUN_CACHE_GB"
        with suppress(OSError):
            nearest = next(path for path in (self._folder, *self._folder.parents) if path.exists())
            held = sum(entry_size for _, entry_size, _ in self._entries())
            if shutil.disk_usage(nearest).free + held < size + _SPARE_DISK_BYTES:
                return f"{size / 1e9:.1f} GB of disk for FORERUN_CACHE_DIR"
        return None

    def entry(
        self, key: str, size: int, pack: Packer, is_vital: bool = False
    ) -> MappedEntry | None:
        """The entry of this key, packed now if there is no sound one. None if it cannot be kept.

        The default size limit does not hold for one that `is_vital`.
        """
        if size + _CHECKSUM_BYTES > self._limit and not (is_vital and self._given_limit is None):
            if self._limit:
                logger.info("The packed weights exceed FORERUN_CACHE_GB, so they are not cached.")
            return None
        path = self._folder / (key + _SUFFIX)
        try:
            with ExitStack() as stack:
                note = self._lock(path, stack)
                entry = _sound_entry(path, size, note) or self._write(path, size, pack)
                if note:  # entries are dropped by the time of their note
                    note.truncate(0)
                    note.write(entry.note)
                return entry
        except OSError as error:
            logger.warning(
                "Could not cache the packed weights in %s (%s); the next start packs them again.",
                self._folder,
                first_line(error),
            )
            return None

    def _lock(self, path: Path, stack: ExitStack) -> IO[bytes] | None:
        """Opens an entry's note, once no other process is packing that entry.

        A folder that cannot be written to has no notes, and its entries are hashed every time.
        """
        note_path = path.with_suffix(_NOTE_SUFFIX)
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            self._folder.chmod(0o700)
            try:
                note = stack.enter_context(locked(note_path))
            except BlockingIOError:
                logger.info("Waiting for another process that is loading the same weights.")
                note = stack.enter_context(locked(note_path, waits=True))
        except OSError:
            if os.path.isfile(path):
                return None
            raise
        stack.callback(lambda: None if path.exists() else note_path.unlink(missing_ok=True))
        note_path.chmod(0o600)
        return note

    def _write(self, path: Path, size: int, pack: Packer) -> MappedEntry:
        total = size + _CHECKSUM_BYTES
        self._make_room(total)
        checksum = xxhash.xxh3_128(path.stem.encode())
        with atomic_write(path, shared=True, synced=False) as partial, partial.open("r+b") as file:
            partial.chmod(0o600)
            # A disk that filled up under the mapping would kill the process.
            machine.reserve(file.fileno(), total)
            pages = machine.map_file(file.fileno(), total, mmap.ACCESS_WRITE)
            for part in pack(np.frombuffer(pages, np.uint8, size)):
                checksum.update(part.data)
            pages[size:] = checksum.digest()
            pages.madvise(mmap.MADV_DONTNEED)  # unmaps them here; the system keeps them
        return MappedEntry(path)

    def _entries(self) -> list[tuple[int, int, Path]]:
        """The time of last use, size and path of each entry, the latest first."""
        entries = []
        for path in self._folder.glob("*.packed-v*"):
            with suppress(FileNotFoundError):  # another process may be tidying too
                if path.suffix != ".partial":
                    note = path.with_suffix(_NOTE_SUFFIX)
                    used = (note if note.exists() else path).stat().st_mtime_ns
                    entries.append((used, path.stat().st_size, path))
        return sorted(entries, reverse=True)

    def _make_room(self, size: int) -> None:
        """Drops the entries unused for longest, and what killed processes left half written."""
        remove_abandoned(self._folder)
        idle = [(held, path) for _, held, path in self._entries() if not _is_in_use(path)]
        on_disk = shutil.disk_usage(self._folder).free + sum(held for held, _ in idle)
        if on_disk < size + _SPARE_DISK_BYTES:
            raise OSError("the disk is nearly full")
        within_limit = self._limit - size if size <= self._limit else self._limit
        room = min(within_limit, on_disk - size - _SPARE_DISK_BYTES)
        for held, path in idle:
            room -= held
            if room < 0:
                path.unlink(missing_ok=True)
                path.with_suffix(_NOTE_SUFFIX).unlink(missing_ok=True)


def _sound_entry(path: Path, size: int, note: IO[bytes] | None) -> MappedEntry | None:
    if not path.is_file():
        return None
    if path.stat().st_mode & 0o077:
        with suppress(OSError):
            path.chmod(0o600)
    entry = MappedEntry(path)
    is_known = note is not None and os.pread(note.fileno(), 1000, 0) == entry.note
    if entry.size == size and (is_known or entry.matches_its_checksum(path.stem)):
        logger.debug("Mapped the packed weights in %s.", path)
        return entry
    logger.warning("The cached weights %s are damaged, so they are packed again.", path)
    path.unlink()
    return None


def _is_in_use(path: Path) -> bool:
    """Whether a process has the entry mapped. Deleting it would then free no room."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _given_limit() -> int | None:
    given = os.environ.get("FORERUN_CACHE_GB", "").strip()
    if not given:
        return None
    with suppress(ValueError, OverflowError):
        if (limit := int(float(given) * 1e9)) >= 0:
            return limit
    raise OptionError(f"FORERUN_CACHE_GB={given} is not a size; give gigabytes, or 0 for no cache.")
