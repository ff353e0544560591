"""Packed weights on disk, so that a quantized model is packed only once.

An entry is the packed bytes followed by their checksum. Nothing that goes wrong here is an error:
the weights are then packed again.

Only its owner may read the cache. Who may read a checkpoint depends on every folder above it, so
no wider mode is sure to be as narrow.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.backends.native.machine import usable_cores
from forerun.errors import OptionError, first_line
from forerun.utils.atomic import atomic_write, remove_abandoned
from forerun.utils.log import logger

_SUFFIX = ".packed-v1"
_DEFAULT_LIMIT_GB = 50
_CHUNK_BYTES = 8 << 20  # hashed while it is still in the processor's cache
_CHECKSUM_BYTES = 16
_SPARE_DISK_BYTES = 1 << 30


class WeightCache:
    """A folder of packed weights, with a size limit and least-recently-used eviction."""

    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        root = os.path.expanduser(os.environ.get("FORERUN_CACHE_DIR") or home / "forerun")
        self._folder = Path(root) / "weights"
        self._limit = _limit_in_bytes()

    def fetch(self, key: str, memory: NDArray[np.uint8]) -> bool:
        """Fills the memory, if there is a sound entry. Otherwise leaves it zeroed."""
        path = self._folder / (key + _SUFFIX)
        if not self._limit or not os.path.isfile(path):
            return False

        def read_chunk(start: int) -> bytes:
            chunk = memory[start : start + _CHUNK_BYTES]
            os.preadv(file.fileno(), [chunk.data], start)
            return xxhash.xxh3_128_digest(chunk.data)

        with (
            suppress(OSError),
            path.open("rb") as file,
            ThreadPoolExecutor(usable_cores()) as threads,
        ):
            digests = b"".join(threads.map(read_chunk, range(0, len(memory), _CHUNK_BYTES)))
            file.seek(len(memory))
            if file.read(_CHECKSUM_BYTES + 1) == _checksum(key, digests):
                with suppress(OSError):
                    path.touch()  # entries are dropped by their time of last use
                    path.chmod(0o600)
                    self._folder.chmod(0o700)
                logger.debug("Read packed weights from %s.", path)
                return True
        logger.warning("The cached weights %s are damaged, so they are packed again.", path)
        memory.fill(0)
        return False

    def store(self, key: str, memory: NDArray[np.uint8]) -> None:
        size = len(memory) + _CHECKSUM_BYTES
        if size > self._limit:
            if self._limit:
                logger.info("The packed weights exceed FORERUN_CACHE_GB, so they are not cached.")
            return
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            self._folder.chmod(0o700)
            self._make_room(size)
            if shutil.disk_usage(self._folder).free < size + _SPARE_DISK_BYTES:
                raise OSError("the disk is nearly full")
            self._write(key, memory)
        except OSError as error:
            logger.warning(
                "Could not cache the packed weights in %s (%s); the next start packs them again.",
                self._folder,
                first_line(error),
            )

    def _write(self, key: str, memory: NDArray[np.uint8]) -> None:
        """Writes an entry, without fsync.

        Loading does not wait for the disk: the checksum shows what a power cut has damaged.
        """
        path = self._folder / (key + _SUFFIX)
        with atomic_write(path, shared=True, synced=False) as partial, partial.open("wb") as file:
            partial.chmod(0o600)
            digests = b""
            for start in range(0, len(memory), _CHUNK_BYTES):
                chunk = memory[start : start + _CHUNK_BYTES].data
                digests += xxhash.xxh3_128_digest(chunk)
                file.write(chunk)
            file.write(_checksum(key, digests))

    def _make_room(self, size: int) -> None:
        """Drops the entries unused for longest, and what killed processes left half written."""
        remove_abandoned(self._folder)
        entries = []
        for path in self._folder.glob("*.packed-v*"):
            with suppress(FileNotFoundError):  # another process may be tidying too
                if path.suffix != ".partial":
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = size
        for _, entry_size, path in sorted(entries, reverse=True):
            total += entry_size
            if total > self._limit:
                path.unlink(missing_ok=True)


def _checksum(key: str, chunk_digests: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + chunk_digests)


def _limit_in_bytes() -> int:
    given = os.environ.get("FORERUN_CACHE_GB", "").strip()
    with suppress(ValueError, OverflowError):
        limit = int(float(given or _DEFAULT_LIMIT_GB) * 1e9)
        if limit >= 0:
            return limit
    raise OptionError(f"FORERUN_CACHE_GB={given} is not a size; give gigabytes, or 0 for no cache.")
