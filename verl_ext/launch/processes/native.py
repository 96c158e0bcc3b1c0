"""Settings of the native libraries under torch, for a run on a CPU."""

import ctypes
import os
import platform
from pathlib import Path

import psutil

# glibc hands every large tensor back to the system when it is freed, and pays a page fault for each 4 kB of
# the next. These keep that memory for reuse: by variable, the number that mallopt knows it by, and the value.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
}
_ARENA_MAX = -8


def shorten_spinning() -> None:
    """An idle OpenMP thread spins for milliseconds, on a core that the run's other processes need.

    Call before torch is imported.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def use_one_arena() -> None:
    """Only glibc's first arena can keep a freed block above 64 MB, and forked workers inherit the others.

    Call before any thread starts, as one does when pyarrow is imported.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """For this process, its copies and its children. A user's own values are kept."""
    if platform.libc_ver()[0] != "glibc":
        return
    use_one_arena()
    os.environ.setdefault("MALLOC_ARENA_MAX", "1")
    for name, (parameter, value) in _KEEP_FREED_MEMORY.items():
        if name not in os.environ:
            os.environ[name] = str(value)
            ctypes.CDLL(None).mallopt(parameter, value)


def use_huge_pages() -> None:
    """Large tensors then take a page fault for every 2 MB, and products miss the TLB less.

    Call before torch makes a tensor.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
