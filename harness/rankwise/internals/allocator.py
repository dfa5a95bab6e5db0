"""Make glibc's and torch's allocators give back what a large model has freed."""

import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_PR_SET_THP_DISABLE = 41
# What `make_room_for` adds to the heap, and in which pieces.
_RESERVE, _PIECE = 1 << 41, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
_reserved: list[int] = []
_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


class _HeapInfo(ctypes.Structure):
    """glibc's mallinfo2, whose last field is the free size at the top of the heap."""

    _fields_ = (("others", ctypes.c_size_t * 9), ("top", ctypes.c_size_t))


def release_memory() -> None:
    gc.collect()
    if _is_glibc:
        _libc.malloc_trim(ctypes.c_size_t(sum(_reserved)))


def return_large_blocks_at_once() -> None:
    """Have glibc return blocks of 1 MiB or more when they are freed.

    It would keep up to 32 MiB on its heap, where FSDP's buffers leave holes of three times their size.
    """
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def use_huge_pages() -> None:
    """Put large tensors on huge pages, which are far cheaper to touch first. torch reads this on its first use."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def avoid_huge_pages() -> None:
    """Keep the header of an untouched block from costing 2 MiB."""
    if hasattr(_libc, "prctl"):
        _libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)


def make_room_for(size: int) -> None:
    """Let glibc hand out a block of this size, even if it is larger than the machine's memory.

    Linux refuses to map that much at once, but lets the heap grow piece by piece. The process cannot fork afterwards.
    """
    if size < _PIECE or not hasattr(_libc, "mallinfo2"):
        return
    _libc.malloc.restype, _libc.mallinfo2.restype = ctypes.c_void_p, _HeapInfo
    # Small blocks split the large ones that were freed, so the top of the heap runs out. A malloc must not find that
    # out: one that fails moves the thread to another arena for good.
    if _libc.mallinfo2().top >= _RESERVE // 2:
        return
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _libc.mallopt(_M_MMAP_MAX, 0)
    _reserved.append(_RESERVE)
    for piece in [_libc.malloc(ctypes.c_size_t(_PIECE)) for _ in range(sum(_reserved) // _PIECE)]:
        _libc.free(ctypes.c_void_p(piece))
