"""Avoiding page faults in work that frees and allocates the same tensors at every step."""

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory, so that the next step can reuse it without page faults.

    Blocks over 32 MiB, which is glibc's limit, still go back to the system. A user's own malloc settings are kept.
    """
    _tune_glibc(32 << 20, 256 << 20)


def return_freed_memory() -> None:
    """Makes glibc give blocks over 1 MiB back to the system, for a sharded model on CPU slots.

    FSDP2 allocates and frees each block's weights in every pass. glibc would not reuse the gaps that those leave in
    its heap, which then grows to several times the whole model.
    """
    _tune_glibc(1 << 20, 32 << 20)


def huge_page_memory(size: int, *more_advice: str) -> mmap.mmap:
    """Private memory that asks for huge pages. `more_advice` has other `MADV_*` names to try."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for advice in ("MADV_HUGEPAGE", *more_advice):
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return memory


def _tune_glibc(mmap_threshold: int, trim_threshold: int) -> None:
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        mallopt(_M_TRIM_THRESHOLD, trim_threshold)
