"""Has the system provide a cache's memory before the first prefix is read into it.

On a virtual machine the first touch of memory can take three times as long as the disk does.
"""

import ctypes
import mmap
import sys
from collections import abc

import numpy as np

from forerun.cache.disk.stored_groups import AnyStoredGroup
from forerun.cache.groups import CacheGroup

_MOST_BYTES = 2 << 30
_BYTES_A_CALL = 4 << 20  # the process can map nothing else during one
_MADV_POPULATE_WRITE = 23  # it changes no contents


def page_in(groups: abc.Sequence[AnyStoredGroup], size: int) -> abc.Iterator[None]:
    """Works through about so many bytes of the pools' first blocks, which are taken first. It
    yields often, and may be dropped at any point. Only numpy's memory on Linux is paged in."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    groups = [stored for stored in groups if isinstance(stored.group, CacheGroup)]
    block_bytes = sum(stored.payload_bytes for stored in groups)
    for pool, stored in {stored.pool: stored for stored in groups}.items():
        tables = sum(len(each.group.keys(b"")) for each in groups if each.pool is pool)
        count = min(pool.count, min(size, _MOST_BYTES) // block_bytes * tables)
        for first, last in zip(stored.views_at(0), stored.views_at(max(0, count - 1)), strict=True):
            if count and isinstance(first, np.ndarray):
                start = first.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
                end = last.ctypes.data + int(np.dot(np.subtract(last.shape, 1), last.strides))
                for at in range(start, end, _BYTES_A_CALL):
                    yield
                    advise(at, min(_BYTES_A_CALL, end - at), _MADV_POPULATE_WRITE)
