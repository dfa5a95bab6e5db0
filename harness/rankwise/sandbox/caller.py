"""The thread behind a stopped system call: its memory, its descriptors and its rights."""

import ctypes
import errno
import functools
import os

from rankwise.records.errors import UsageError

CURRENT_FOLDER = -100  # AT_FDCWD
_PATH_MAX = _PAGE = 4096
_libc = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_size_t * 2
_ONE, _ZERO = ctypes.c_ulong(1), ctypes.c_ulong(0)


class Unreadable(UsageError):
    """The caller's memory is closed to the keeper."""


def call_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _status(thread: int | str) -> dict[str, str]:
    with open(f"/proc/{thread}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}


def _mounts(thread: int | str) -> tuple[str, str]:
    return os.readlink(f"/proc/{thread}/ns/mnt"), os.readlink(f"/proc/{thread}/root")


@functools.cache
def _own_identity() -> tuple[str, tuple[str, str]]:
    return _status("self")["Uid"], _mounts("self")


class Caller:
    """An `OSError` from a method is the error that the call itself would have given."""

    def __init__(self, thread: int) -> None:
        self.thread = thread

    def take_rights(self) -> None:
        """The keeper acts for the caller, so a path must mean the same to both, with the same rights and umask."""
        status = _status(self.thread)
        if (status["Uid"], _mounts(self.thread)) != _own_identity():
            raise UsageError(
                f"{status['Name']} writes files as another user or inside a container, where rankwise cannot"
                " keep them safe; run rankwise as that user, or inside that container"
            )
        os.umask(int(status["Umask"], 8))

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self._transfer(_libc.process_vm_readv, buffer, address)
        return buffer.raw

    def write(self, address: int, content: bytes) -> None:
        self._transfer(_libc.process_vm_writev, ctypes.create_string_buffer(content, len(content)), address)

    def text(self, address: int) -> str:
        # The next page may not be mapped.
        content = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in content:
            content = self.read(address, _PATH_MAX)
        if (end := content.find(0)) < 0:
            raise call_error(errno.ENAMETOOLONG)
        return os.fsdecode(content[:end])

    def open_file(self, descriptor: int) -> str:
        """The link in /proc to what the caller has open."""
        number = ctypes.c_int(descriptor).value
        return f"/proc/{self.thread}/cwd" if number == CURRENT_FOLDER else f"/proc/{self.thread}/fd/{number}"

    def name_of(self, descriptor: int) -> str:
        try:
            return os.readlink(self.open_file(descriptor))
        except FileNotFoundError:
            raise call_error(errno.EBADF) from None

    def position_and_flags(self, descriptor: int) -> tuple[int, int]:
        with open(self.open_file(descriptor).replace("/fd/", "/fdinfo/")) as file:
            _, position, _, flags, *_ = file.read().split()
        return int(position), int(flags, 8)

    def _transfer(
        self, function: "ctypes._NamedFuncPointer", buffer: ctypes.Array[ctypes.c_char], address: int
    ) -> None:
        size = len(buffer)
        done = function(self.thread, _Span(ctypes.addressof(buffer), size), _ONE, _Span(address, size), _ONE, _ZERO)
        if done < 0 and ctypes.get_errno() not in (errno.EFAULT, errno.ESRCH):
            raise Unreadable(
                f"rankwise cannot see which files {_status(self.thread)['Name']} changes, since it may not read that"
                " program's memory; run it as your own user, where kernel.yama.ptrace_scope is 0 or 1"
            )
        if done != size:
            raise call_error(errno.EFAULT)
