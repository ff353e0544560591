"""What this process may use of the machine: instruction set, cores and memory."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ModelError, OptionError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_HUGE_PAGE = 2 << 20


def choose_isa() -> str:
    supported = _native.supported_isas()
    wanted = os.environ.get("FORERUN_ISA", "").strip().lower() or supported[0]
    if wanted not in supported:
        raise OptionError(
            f"FORERUN_ISA={wanted} cannot run here; unset it or use {', '.join(supported)}."
        )
    return wanted


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, any of which may hold the tightest limit."""
    for line in _words(_OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            yield _CGROUP_ROOT / (controller if controllers else "") / folder


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _limit(words: list[str]) -> int | None:
    """The number in a cgroup file, which holds "max" or -1 for no limit."""
    return int(words[0]) if words and words[0].isdigit() else None


def usable_cores() -> int:
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    # Two threads on one large machine's core only compete for its multipliers.
    cores = min(allowed, max(psutil.cpu_count(logical=False) or logical, 4))
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max")
        words = words or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if quota := _limit(words):
            cores = min(cores, math.ceil(quota / int(words[1])))
    return cores


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        limit = _limit(_words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes"))
        if limit is not None:
            free = min(free, limit - psutil.Process().memory_info().rss)
    return max(0, free)


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once they are touched, in huge pages where possible."""
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise ModelError(
            f"The system refused {size / 1e9:.1f} GB of memory; use a smaller model or KV budget."
        ) from None
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + size]


def map_file(descriptor: int, size: int, access: int) -> mmap.mmap:
    """A shared mapping, in huge pages where the file system has them."""
    pages = mmap.mmap(descriptor, size, access=access)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def reserve(descriptor: int, size: int) -> None:
    """Gives an empty file this many zero bytes, with their room on the disk."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def touch(memory: NDArray[np.uint8]) -> None:
    """Brings mapped bytes into memory, so that the first pass does not wait for them."""
    memory[:: mmap.PAGESIZE].max(initial=0)


def boot_id() -> str:
    """A text that changes whenever the system starts anew."""
    return "".join(_words(_BOOT_ID)) or str(psutil.boot_time())
