"""The thread behind a stopped system call: its memory, its rights, and what its paths mean."""

import ctypes
import errno
import functools
import os
import stat

from rankwise.records.errors import UsageError

CURRENT_FOLDER = -100  # AT_FDCWD
_PATH_MAX, _MAX_LINKS = 4096, 40


def _status(thread: int | str) -> dict[str, str]:
    with open(f"/proc/{thread}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}


def _view(thread: int | str) -> tuple[str, str]:
    return os.readlink(f"/proc/{thread}/ns/mnt"), os.readlink(f"/proc/{thread}/root")


@functools.cache
def _own_identity() -> tuple[str, tuple[str, str]]:
    return _status("self")["Uid"], _view("self")


def path_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Caller:
    """An `OSError` from a method is the error that the call itself would have given."""

    def __init__(self, thread: int) -> None:
        self.thread = thread

    @functools.cached_property
    def _status(self) -> dict[str, str]:
        return _status(self.thread)

    @property
    def umask(self) -> int:
        return int(self._status["Umask"], 8)

    def require_same_identity(self) -> None:
        """The keeper acts for the caller, so a path must mean the same to both, with the same rights."""
        if (self._status["Uid"], _view(self.thread)) != _own_identity():
            raise UsageError(
                f"{self._status['Name']} writes files as another user or inside a container, where audit cannot"
                " keep them safe; run rankwise as that user, or inside that container"
            )

    def read(self, address: int, size: int) -> bytes:
        try:
            memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        except PermissionError:
            raise UsageError(
                f"audit cannot see which files {self._status['Name']} changes, since it may not read that program's"
                " memory; run it as your own user, where kernel.yama.ptrace_scope is 0 or 1"
            ) from None
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise path_error(errno.EFAULT) from None
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        content, end, _ = self.read(address, _PATH_MAX).partition(b"\0")
        if not end:
            raise path_error(errno.ENAMETOOLONG)
        return os.fsdecode(content)

    def open_file(self, descriptor: int) -> str:
        """A path to what the caller has open. It holds after a rename or a removal too."""
        number = ctypes.c_int(descriptor).value
        path = f"/proc/{self.thread}/cwd" if number == CURRENT_FOLDER else f"/proc/{self.thread}/fd/{number}"
        if not os.path.lexists(path):
            raise path_error(errno.EBADF)
        return path

    def resolve(self, folder: int, text: str, follow: bool) -> str:
        """The path without links, as the kernel reads it for the caller. Only its last part may be missing.

        `os.path.realpath` would take /proc/self, and so /dev/stdout, for this process.
        """
        if not text:
            raise path_error(errno.ENOENT)
        path = "/" if text.startswith("/") else os.readlink(self.open_file(folder))
        parts = _reversed_parts(text)
        links = 0
        while parts:
            part = parts.pop()
            if path == "/proc" and part in ("self", "thread-self"):
                part = str(self.thread)
            candidate = os.path.normpath(os.path.join(path, part))
            if not parts and not (follow and os.path.islink(candidate)):
                return candidate
            mode = os.lstat(candidate).st_mode
            if stat.S_ISDIR(mode):
                path = candidate
            elif not stat.S_ISLNK(mode):
                raise path_error(errno.ENOTDIR)
            elif not parts and candidate.startswith("/proc/") and not os.path.exists(os.readlink(candidate)):
                return candidate  # An open file that has no name, such as a pipe.
            else:
                links += 1
                if links > _MAX_LINKS:
                    raise path_error(errno.ELOOP)
                target = os.readlink(candidate)
                path = "/" if target.startswith("/") else path
                parts += _reversed_parts(target)
        return path


def _reversed_parts(text: str) -> list[str]:
    return [part for part in reversed(text.split("/")) if part]
