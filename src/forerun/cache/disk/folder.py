"""The files of the prefix cache, in a folder that any number of processes and models may share.

A file is a header, one block's bytes in one group, and zeros up to a whole page. The header holds
the format's version, and a checksum of the file's name and the rest. A file appears whole, by a
rename, and never changes. It is not synced: what a power cut damages fails its checksum.

There is no index to keep sound. A file's time of modification is its last use. A ledger counts the
bytes, and is set right whenever the folder is listed. Whoever writes holds the ledger's lock.
"""

import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forerun.backends.cache_views import Bytes
from forerun.utils.log import logger

_MAGIC = b"forerun prefix" + (1).to_bytes(2, "little")  # with the format's version
_HEADER_BYTES = 64
_PAGE = 4096
# Files of this size pass the system's cache by. That takes a third of the processor's time or less,
# and does not push mapped weights out of memory.
_LEAST_DIRECT_BYTES = 128 << 10
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.prefix")
# Eviction goes this share beyond what is needed, so that the folder is seldom listed.
_SLACK = 0.1
_MOST_SPARE_DISK_BYTES = 1 << 30
_CLOCK_SKEW_NS = 60 * 10**9


def file_name(model: bytes, block: bytes) -> str:
    """The name for these two digests."""
    return f"{model[:8].hex()}-{block[:16].hex()}.prefix"


class FileImage:
    """Memory for one file at a time, aligned as direct transfers need."""

    def __init__(self) -> None:
        self._memory = self.whole = np.empty(0, np.uint8)

    def payload(self, size: int) -> Bytes:
        """Makes `whole` a file with room for so many bytes, and returns that room."""
        end = _HEADER_BYTES + size
        total = file_bytes(size)
        if len(self._memory) < total:
            memory = np.empty(total + _PAGE, np.uint8)
            self._memory = memory[-memory.ctypes.data % _PAGE :][:total]
        self.whole = self._memory[:total]
        self.whole[end:] = 0
        return self.whole[_HEADER_BYTES:end]

    def header(self, name: str) -> bytes:
        checksum = xxhash.xxh3_128(name.encode())
        checksum.update(self.whole[_HEADER_BYTES:].data)
        return (_MAGIC + checksum.digest()).ljust(_HEADER_BYTES, b"\0")


def file_bytes(payload_bytes: int) -> int:
    return -(-(_HEADER_BYTES + payload_bytes) // _PAGE) * _PAGE


class _Listed(NamedTuple):
    last_use: int  # in nanoseconds, as are all times here
    size: int
    name: str


class PrefixFolder:
    """Reads, writes and evicts the files. Any thread may read, and one at a time may write.

    No fault of the disk is an error: each kind is logged once.
    """

    def __init__(self, parent: Path, limit: int) -> None:
        self.path = parent / "forerun-prefixes"
        self.limit = limit
        self.used_bytes = 0  # of all who share it, when this process last wrote
        self._warned: set[str] = set()
        self._no_room_until = 0  # the latest last use that older files could not make way for
        self._direct = getattr(os, "O_DIRECT", 0)

    def prepare(self) -> bool:
        """Makes the folder if need be. Returns whether it may be used, if only for reading."""
        try:
            self._make()
        except OSError as error:
            logger.warning("Prefixes are not kept in %s (%s).", self.path, error.strerror)
            return False
        return True

    def has(self, name: str) -> bool:
        return os.path.lexists(f"{self.path}/{name}")

    def read(self, name: str, image: FileImage) -> bool:
        """Fills the image, and returns whether the file was sound. A damaged one is deleted."""
        try:
            with self._opened(name, os.O_RDONLY) as file:
                is_whole = os.fstat(file).st_size == len(image.whole)
                is_whole = is_whole and self._transfer(os.readv, file, image.whole)
            if is_whole and image.whole[:_HEADER_BYTES].tobytes() == image.header(name):
                return True
            self.warn("Damaged files in %s are deleted, and their tokens are computed again.")
        except FileNotFoundError:  # it has been evicted
            return False
        except OSError as error:
            self.warn("Cannot read a file in %s (%s); its tokens are computed.", error.strerror)
        with suppress(OSError):
            (self.path / name).unlink()
        return False

    def touch(self, name: str, last_use: int) -> bool:
        """Records a use of the file. Returns whether there is one."""
        path = f"{self.path}/{name}"
        try:
            before = os.lstat(path).st_mtime_ns
        except OSError:
            return False
        if _credible(before) < last_use:
            with suppress(OSError):
                os.utime(path, ns=(last_use, last_use))
        return True

    def may_keep(self, last_use: int) -> bool:
        return last_use > self._no_room_until

    def write(self, name: str, image: FileImage, last_use: int) -> None:
        """Adds a file, unless only those that were used later could make way for it."""
        size, partial = len(image.whole), self.path / "writing.partial"
        image.whole[:_HEADER_BYTES] = np.frombuffer(image.header(name), np.uint8)
        with self._writing(), self._ledger():
            if not self._make_room(size, last_use):
                return
            try:
                with self._opened(partial.name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
                    self._transfer(os.writev, file, image.whole)
                os.utime(partial, ns=(last_use, last_use))
                partial.replace(self.path / name)
                self.used_bytes += size
            except OSError:
                partial.unlink(missing_ok=True)
                raise

    def trim(self) -> None:
        """Counts the files anew, and evicts what is over the limit, which may have been lowered."""
        with self._writing(), self._ledger():
            (self.path / "writing.partial").unlink(missing_ok=True)  # of a killed process
            files = self._list()
            self._evict(files, self.used_bytes - self.limit)

    def bytes_of(self, model: bytes) -> int:
        with suppress(OSError):
            return sum(file.size for file in self._list(model))
        return 0

    def delete_model(self, model: bytes) -> bool:
        """Deletes one model's files, and returns whether none is left."""
        with self._writing(), self._ledger():
            self._evict(self._list(model), np.inf)
            self._no_room_until = 0
            return True
        return False

    def warn(self, message: str, *details: object) -> None:
        """Logs a message, whose first field is the folder, unless it has been logged before."""
        if (key := f"{message} {details}") not in self._warned:
            self._warned.add(key)
            logger.warning(message, self.path, *details)

    def _make(self) -> None:
        """A folder that the user made keeps its mode, so the files have one of their own in it."""
        for folder in (*reversed(self.path.parents), self.path):
            if not os.path.lexists(folder):
                folder.mkdir(0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it is not a folder of this user's")
        if status.st_mode & 0o077:
            self.path.chmod(stat.S_IMODE(status.st_mode) & 0o700)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn("Cannot write to %s (%s); new prefixes stay in memory.", error.strerror)

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        """Keeps other writers out, and `used_bytes` in step with theirs."""
        if not self.path.exists():  # the user has cleared the cache
            self._make()
        with self._opened("ledger", os.O_RDWR | os.O_CREAT) as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if (count := os.pread(file, 20, 0)).isdigit():
                    self.used_bytes = int(count)
                else:
                    self._list()
                yield
                os.pwrite(file, b"%020d" % self.used_bytes, 0)
            finally:
                with suppress(OSError):  # closing would not do, if a fork has copied the descriptor
                    fcntl.flock(file, fcntl.LOCK_UN)

    def _make_room(self, size: int, last_use: int) -> bool:
        disk = shutil.disk_usage(self.path)
        free = disk.free - min(_MOST_SPARE_DISK_BYTES, disk.total // 20)
        if self.used_bytes + size <= self.limit and size <= free:
            return True
        if size > self.limit:
            self.warn("The limit of %s is below one file's %d bytes; raise it.", size)
            return False
        older = [file for file in self._list() if file.last_use < last_use]
        room = min(self.limit, self.used_bytes + free)
        if room < self.limit:
            self.warn("The disk of %s is nearly full, so fewer prefixes are kept.")
        excess = self.used_bytes + size - room
        if excess > sum(file.size for file in older):
            self._no_room_until = max(self._no_room_until, last_use)
            return False
        if excess > 0:
            self._evict(older, excess + _SLACK * room)
        return True

    def _list(self, model: bytes = b"") -> list[_Listed]:
        """One model's files, or all, from the least recently used on. It sets `used_bytes`."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        own = entry.stat()
                        files.append(_Listed(_credible(own.st_mtime_ns), own.st_size, entry.name))
        self.used_bytes = sum(file.size for file in files)
        return sorted(file for file in files if file.name.startswith(model[:8].hex()))

    def _evict(self, files: list[_Listed], size: float) -> None:
        for file in files:
            if size <= 0:
                return
            (self.path / file.name).unlink(missing_ok=True)
            size -= file.size
            self.used_bytes -= file.size

    @contextmanager
    def _opened(self, name: str, flags: int) -> Iterator[int]:
        file = os.open(f"{self.path}/{name}", flags | os.O_NOFOLLOW, 0o600)
        try:
            yield file
        finally:
            os.close(file)

    def _transfer(self, move: Any, file: int, memory: Bytes) -> bool:
        """Reads or writes all of the memory. Returns False if the file ends first."""
        is_direct = self._direct and len(memory) >= _LEAST_DIRECT_BYTES
        while len(memory):
            try:
                if is_direct:
                    fcntl.fcntl(file, fcntl.F_SETFL, self._direct)
                count = move(file, [memory.data])
            except OSError as error:
                if not is_direct or error.errno != errno.EINVAL:
                    raise
                is_direct = self._direct = 0  # this file system has no direct transfers
                fcntl.fcntl(file, fcntl.F_SETFL, 0)
                continue
            if not count:
                return False
            memory = memory[count:]
        return True


def _credible(last_use: int) -> int:
    """A time in the future, from a clock that was wrong, would keep its file for ever."""
    return last_use if last_use < time.time_ns() + _CLOCK_SKEW_NS else 0
