"""Reads one prefix from disk into the cache, while the engine goes on with other sequences."""

import threading
import time
from collections import abc, deque
from contextlib import suppress
from dataclasses import dataclass

from forerun.cache.disk.folder import FileImage, PrefixFolder
from forerun.cache.disk.stored_groups import AnyStoredGroup
from forerun.cache.disk.writer import BlockWriter
from forerun.errors import first_line

# Enough to keep a disk's queue full. Each has memory for one file.
_THREADS = 4


@dataclass(slots=True)
class Piece:
    """One block of a prefix in one group, with the ids that are held for it."""

    stored: AnyStoredGroup
    block_hash: bytes
    blocks: list[int]
    is_wanted: bool  # from the disk; or else it was in memory already
    is_read: bool = False


class PrefixLoad:
    """The reads of some pieces. Nothing else may use their blocks until it is done."""

    def __init__(
        self, folder: PrefixFolder, writer: BlockWriter, pieces: abc.Sequence[Piece]
    ) -> None:
        self.pieces = pieces
        self.started = self.ended = time.perf_counter()
        self._folder, self._writer = folder, writer
        self._left = deque(piece for piece in pieces if piece.is_wanted)
        self._threads = [
            threading.Thread(target=self._work, name="forerun-prefix-reader", daemon=True)
            for _ in range(min(_THREADS, len(self._left)))
        ]

    def start(self) -> None:
        with suppress(RuntimeError):  # there are no threads to be had, and what is unread is a miss
            for thread in self._threads:
                thread.start()

    def wait(self, seconds: float | None) -> bool:
        """Waits up to so long, and returns whether it is done."""
        deadline = time.monotonic() + (seconds or 0)
        for thread in self._threads:
            if thread.is_alive():
                thread.join(seconds and max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def cancel(self) -> None:
        """Returns once the files that have been begun are read."""
        self._left.clear()
        self.wait(None)

    def _work(self) -> None:
        """Goes on after a damaged file, so that one load clears away all of them."""
        image = FileImage()
        while piece := self._next():
            stored, name = piece.stored, piece.stored.name(piece.block_hash)
            try:
                payload = image.payload(stored.payload_bytes)
                if self._writer.read(name, payload) or self._folder.read(name, image):
                    stored.restore(piece.block_hash, piece.blocks, payload)
                    piece.is_read = True
            except Exception as error:  # of memory, or of the device
                self._folder.warn("A block was not read from %s (%s).", first_line(error))
        self.ended = time.perf_counter()

    def _next(self) -> Piece | None:
        with suppress(IndexError):
            return self._left.popleft()
        return None
