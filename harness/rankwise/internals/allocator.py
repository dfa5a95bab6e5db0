"""Make glibc's and torch's allocators give back what a large model has freed."""

import ctypes
import gc
import os

_M_MMAP_THRESHOLD = -3
_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def release_memory() -> None:
    gc.collect()
    if _is_glibc:
        _libc.malloc_trim(0)


def return_large_blocks_at_once() -> None:
    """Have glibc return blocks of 1 MiB or more when they are freed.

    It would keep up to 32 MiB on its heap, where FSDP's buffers leave holes of three times their size.
    """
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def use_huge_pages() -> None:
    """Put large tensors on huge pages, which are far cheaper to touch first. torch reads this on its first use."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
