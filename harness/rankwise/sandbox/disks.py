"""Copy a file for the script, and notice a full disk."""

import contextlib
import errno
import fcntl
import os
import stat
import tempfile
from collections.abc import Callable, Iterator

from rankwise.records.errors import UsageError

FULL = (errno.ENOSPC, errno.EDQUOT)
# A write may fail with this much still free.
_SLACK_BYTES = 1 << 20
_CHUNK_BYTES = 64 << 20
_FICLONE = 0x40049409


def full_disk(folder: str) -> UsageError:
    return UsageError(
        f"the disk of {folder} is full, which is no fault of the script. It must hold what the script writes beside"
        " the files that this would replace; make room, or give the script an output folder on a larger disk"
    )


def free_bytes(folder: str) -> float:
    disk = os.statvfs(folder)
    if not disk.f_blocks:  # As some FUSE file systems have it.
        return float("inf")
    return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize


def is_nearly_full(folder: str) -> bool:
    return free_bytes(folder) < _SLACK_BYTES


def takes_no_more(folder: str) -> bool:
    """Whether the disk is full for this user. Only a write shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        return error.errno in FULL
    return is_nearly_full(folder)


def copy(source: str, target: str, with_content: bool, is_cancelled: Callable[[], bool]) -> None:
    """Copy a file with its mode, its times and its holes, by a reflink where the file system has them."""
    status = os.stat(source)
    with open(target, "xb") as new:
        if with_content:
            with open(source, "rb") as old:
                _copy_content(old.fileno(), new.fileno(), os.path.dirname(target), is_cancelled)
    with contextlib.suppress(PermissionError):  # As where owners are mapped.
        os.chmod(target, stat.S_IMODE(status.st_mode) | (0 if status.st_uid == os.geteuid() else 0o600))
        if with_content:
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_content(old: int, new: int, folder: str, is_cancelled: Callable[[], bool]) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old)
        return
    size = os.fstat(old).st_size
    extents = list(_extents(old, size))
    if (needed := sum(end - start for start, end in extents)) > free_bytes(folder):
        raise OSError(errno.ENOSPC, f"its {needed / 2**20:,.0f} MiB do not fit on the disk")
    os.ftruncate(new, size)
    for start, end in extents:
        os.lseek(new, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(new, old, start, min(end - start, _CHUNK_BYTES))):
            start += sent
            if sent == _CHUNK_BYTES and is_cancelled():
                raise OSError(errno.ETIMEDOUT, "the run ended before the copy was made")


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest is a hole.
                return
            raise
        end = min(os.lseek(file, start, os.SEEK_HOLE), size)
        yield start, end
