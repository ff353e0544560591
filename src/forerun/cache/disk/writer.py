"""Writes cached blocks to disk on a thread of its own.

A cached block never changes, so the queue holds only its id, and the thread copies it straight out
of the cache. The engine's thread makes a copy only of one that is evicted before its turn.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakSet

import numpy as np

from forerun.backends.cache_views import Bytes
from forerun.cache.block_pool import BlockPool
from forerun.cache.disk.folder import FileImage, PrefixFolder
from forerun.cache.disk.stored_groups import AnyStoredGroup
from forerun.errors import first_line

# For the copies of evicted blocks. Those that do not fit are never written.
_MOST_COPIED_BYTES = 256 << 20

_Result = TypeVar("_Result")


@dataclass(eq=False, slots=True)
class _Write:
    """One file in the queue."""

    stored: AnyStoredGroup
    block_hash: bytes
    last_use: int
    blocks: list[int]  # none once they have left the cache
    copy: Bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # for those two

    def fill(self, payload: Bytes) -> bool:
        with self.lock:
            if self.blocks:
                self.stored.save(self.block_hash, self.blocks, payload)
            elif self.copy is not None:
                payload[:] = self.copy
            return bool(self.blocks) or self.copy is not None


class BlockWriter:
    """The queue of files to write or touch. Python's exit waits until it is empty."""

    def __init__(self, folder: PrefixFolder) -> None:
        self._folder = folder
        self._start_anew()
        _ALL.add(self)

    def add(self, stored: AnyStoredGroup, block_hash: bytes, last_use: int) -> bool:
        """Queues a block, if it is cached, for the next `wake`. Returns whether it is."""
        if not (blocks := stored.blocks(block_hash)):
            return False
        name, write = stored.name(block_hash), _Write(stored, block_hash, last_use, blocks)
        with self._lock:
            if (first := self._queue.setdefault(name, write)) is write:
                self._by_block.update({(stored.pool, block): write for block in blocks})
            first.last_use = max(first.last_use, last_use)
        return True

    def wake(self) -> None:
        with suppress(RuntimeError):  # Python is exiting
            self.submit(self._drain)

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        """Runs other work on the folder in its turn."""
        return self._thread.submit(work)

    def flush(self) -> None:
        self.submit(self._drain).result()

    def has(self, name: str) -> bool:
        return name in self._queue

    def read(self, name: str, payload: Bytes) -> bool:
        """Gives a file that has yet to be written, if there is one."""
        write = self._queue.get(name)
        return write is not None and write.fill(payload)

    def rescue(self, pool: BlockPool, block: int) -> None:
        """Lets go of a block that is leaving the cache."""
        if write := self._by_block.get((pool, block)):
            with write.lock:
                size = write.stored.payload_bytes
                if write.blocks and self._reserve(size):
                    write.copy = np.empty(size, np.uint8)
                    write.stored.save(write.block_hash, write.blocks, write.copy)
                self._detach(write)

    def discard(self) -> None:
        """Empties the queue. A file that is being written is still finished."""
        with self._lock:
            writes = list(self._queue.values())
            self._queue.clear()
        for write in writes:
            self._retire(write)

    def _start_anew(self) -> None:
        self._thread = ThreadPoolExecutor(1, "forerun-prefix-writer")
        self._lock = threading.Lock()  # for all that follows; it is taken after a write's own
        self._queue: OrderedDict[str, _Write] = OrderedDict()  # by name
        self._by_block: dict[tuple[BlockPool, int], _Write] = {}
        self._copied_bytes = 0

    def _drain(self) -> None:
        image = FileImage()
        while True:
            with self._lock:
                if not self._queue:
                    return
                name, write = next(iter(self._queue.items()))
                last_use = write.last_use
            try:
                self._write(name, write, last_use, image)
            except Exception as error:  # of memory, or of the device
                self._folder.warn("A block was not written to %s (%s).", first_line(error))
            with self._lock:
                if write.last_use != last_use:  # it was used again meanwhile
                    continue
                if self._queue.get(name) is write:
                    del self._queue[name]
            self._retire(write)

    def _write(self, name: str, write: _Write, last_use: int, image: FileImage) -> None:
        folder = self._folder
        if folder.touch(name, last_use) or not folder.may_keep(last_use):
            return
        if write.fill(image.payload(write.stored.payload_bytes)):
            folder.write(name, image, last_use)
        elif self.has(name):
            folder.warn("Some blocks were evicted before the disk of %s could take them.")

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = self._copied_bytes + size <= _MOST_COPIED_BYTES
            self._copied_bytes += size * fits
            return fits

    def _retire(self, write: _Write) -> None:
        with write.lock:
            self._detach(write)
            with self._lock:
                self._copied_bytes -= 0 if write.copy is None else len(write.copy)
            write.copy = None

    def _detach(self, write: _Write) -> None:
        blocks, write.blocks = write.blocks, []
        with self._lock:
            for key in ((write.stored.pool, block) for block in blocks):
                if self._by_block.get(key) is write:
                    del self._by_block[key]


_ALL: WeakSet[BlockWriter] = WeakSet()


def _after_fork() -> None:
    """The child has no thread. The parent writes what was queued."""
    for writer in _ALL:
        writer._start_anew()


os.register_at_fork(after_in_child=_after_fork)
