"""Keeps mapped weights in huge pages, without which decoding is some 6% slower."""

import mmap
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.backends.native import machine

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAPPINGS = Path("/proc/self/smaps")
_MADV_COLLAPSE = 25  # Linux 6.1; Python has no name for it
_LEAST_BYTES = 64 << 20  # fewer are read from the processor's caches
_COPIED_AT_ONCE = 32 << 20
# A copy of one's own may take this share of the free memory. Beyond it, sharing matters more.
_MOST_COPIED_SHARE = 0.25


def private_copy_if_faster(pages: mmap.mmap, size: int) -> NDArray[np.uint8] | None:
    """For a mapping that is in memory. Gives a copy of it in huge pages, where only a process's own
    memory can have them, as with ext4 before Linux 6.16, and where memory is plentiful."""
    if size < _LEAST_BYTES or not _has_huge_pages():
        return None
    mapped = np.frombuffer(pages, np.uint8, size)
    if _huge_share(mapped) > 0.9:
        return None
    with suppress(OSError):  # another program may have read the file in small pages
        pages.madvise(_MADV_COLLAPSE)
    if _huge_share(mapped) or size > _MOST_COPIED_SHARE * machine.free_memory():
        return None
    pages.madvise(mmap.MADV_DONTNEED)
    copy = machine.allocate(size)
    for start in range(0, size, _COPIED_AT_ONCE):
        copy[start : start + _COPIED_AT_ONCE] = mapped[start : start + _COPIED_AT_ONCE]
        pages.madvise(mmap.MADV_DONTNEED, start, _COPIED_AT_ONCE)
    return copy


def _has_huge_pages() -> bool:
    try:
        return "[never]" not in _SETTING.read_text() and _MAPPINGS.exists()
    except OSError:
        return False


def _huge_share(mapped: NDArray[np.uint8]) -> float:
    """How much of a mapping lies in huge pages."""
    own = _MAPPINGS.read_bytes().partition(b"\n%08x-" % mapped.ctypes.data)[2]
    kilobytes = re.findall(rb"(?:File|Shmem)PmdMapped: +(\d+)", own.partition(b"VmFlags")[0])
    return sum(map(int, kilobytes)) * 1024 / len(mapped)
