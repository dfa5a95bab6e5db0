"""The system calls that change files or start programs, and what each one asks for."""

import errno
import fcntl
import os
import platform
import socket
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass

from rankwise.audit.launch.caller import CURRENT_FOLDER, Caller, path_error
from rankwise.audit.launch.seccomp import Condition, Notification
from rankwise.audit.trace.spec import KEEPER_PROBE

_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_RENAME_NOREPLACE = 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@dataclass(frozen=True)
class Open:
    path: str
    flags: int
    mode: int
    # Not so for mknod, which only makes the file.
    returns_descriptor: bool = True


@dataclass(frozen=True)
class Read:
    path: str


@dataclass(frozen=True)
class Remove:
    path: str
    is_folder: bool


@dataclass(frozen=True)
class Rename:
    source: str
    path: str
    replaces: bool


@dataclass(frozen=True)
class Make:
    """A folder, a pipe, a socket, or a symbolic link to `target`. `kind` is its `stat.S_IFMT`."""

    path: str
    kind: int
    target: str | None = None


@dataclass(frozen=True)
class Link:
    source: str
    path: str


@dataclass(frozen=True)
class ChangeContent:
    path: str


@dataclass(frozen=True)
class ChangeTimes:
    path: str


@dataclass(frozen=True)
class ChangeAttributes:
    path: str


@dataclass(frozen=True)
class Execute:
    path: str


Request = Open | Read | Remove | Rename | Make | Link | ChangeContent | ChangeTimes | ChangeAttributes | Execute


def _name(caller: Caller, folder: int, address: int) -> str:
    """Of a folder's entry that is to be made, moved or removed."""
    text = caller.text(address)
    path = caller.resolve(folder, text, follow=False)
    if text.endswith("/") and os.path.lexists(path) and not stat.S_ISDIR(os.lstat(path).st_mode):
        raise path_error(errno.ENOTDIR)
    return path


def _entry(caller: Caller, folder: int, address: int) -> str:
    if os.path.basename(caller.text(address).rstrip("/")) in (".", ".."):
        raise path_error(errno.EINVAL)
    return _name(caller, folder, address)


def _file(caller: Caller, folder: int, address: int, flags: int = 0) -> str:
    """Of a file that is to be changed, given by a path or by a descriptor alone."""
    text = caller.text(address) if address else ""
    if not address or (not text and flags & _AT_EMPTY_PATH):
        return caller.resolve(CURRENT_FOLDER, caller.open_file(folder), follow=True)
    return caller.resolve(folder, text, follow=not flags & _AT_SYMLINK_NOFOLLOW)


def _open(caller: Caller, folder: int, address: int, flags: int, mode: int) -> Request | None:
    flags &= 0x7FFFFFFF
    text = caller.text(address)
    if text == KEEPER_PROBE:
        return Open(text, flags, 0)
    if flags & (os.O_PATH | os.O_DIRECTORY) or text.endswith("/"):
        return None  # O_TMPFILE too, whose file has no name until it is linked.
    if not flags & _WRITING:
        return _read(caller, folder, text)
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    return Open(caller.resolve(folder, text, follow=not (is_exclusive or flags & os.O_NOFOLLOW)), flags, mode & 0o7777)


def _read(caller: Caller, folder: int, text: str) -> Request | None:
    try:
        return Read(caller.resolve(folder, text, follow=True))
    except OSError:
        return None  # The kernel gives its own error.


def _rename(caller: Caller, old_folder: int, old: int, new_folder: int, new: int, flags: int = 0) -> Request:
    if flags & 0xFFFFFFFF & ~_RENAME_NOREPLACE:
        raise path_error(errno.EINVAL)  # As on NFS, two names cannot be exchanged in one call.
    source = _entry(caller, old_folder, old)
    if caller.text(new).endswith("/") and not stat.S_ISDIR(os.lstat(source).st_mode):
        raise path_error(errno.ENOTDIR)
    return Rename(source, _entry(caller, new_folder, new), not flags & _RENAME_NOREPLACE)


def _link(caller: Caller, old_folder: int, old: int, new_folder: int, new: int, flags: int = 0) -> Request:
    source = _file(caller, old_folder, old, flags if flags & _AT_SYMLINK_FOLLOW else flags | _AT_SYMLINK_NOFOLLOW)
    return Link(source, _name(caller, new_folder, new))


def _mknod(caller: Caller, folder: int, address: int, mode: int) -> Request:
    path, kind = _name(caller, folder, address), stat.S_IFMT(mode & 0xFFFF)
    if kind in (0, stat.S_IFREG):
        return Open(path, os.O_CREAT | os.O_EXCL, mode & 0o7777, returns_descriptor=False)
    return Make(path, kind)


def _bind(caller: Caller, address: int, size: int) -> Request | None:
    content = caller.read(address, min(size & 0xFFFFFFFF, 128))
    name = os.fsdecode(content[2:].partition(b"\0")[0])
    if not name or struct.unpack_from("H", content) != (socket.AF_UNIX,):
        return None
    return Make(caller.resolve(CURRENT_FOLDER, name, follow=False), stat.S_IFSOCK)


def _set_flags(caller: Caller, descriptor: int, flags: int) -> Request | None:
    """A file that was opened for appending can be switched to writing anywhere."""
    is_writable = os.lstat(caller.open_file(descriptor)).st_mode & stat.S_IWUSR
    return ChangeContent(_file(caller, descriptor, 0)) if is_writable and not flags & os.O_APPEND else None


def _execute(caller: Caller, folder: int, address: int, flags: int = 0) -> Request | None:
    try:
        return Execute(_file(caller, folder, address, flags | _AT_SYMLINK_NOFOLLOW))
    except OSError:
        return None


@dataclass(frozen=True)
class _Syscall:
    x86_64: int
    aarch64: int | None
    decode: Callable[[Caller, tuple[int, ...]], Request | None]
    condition: Condition | None = None


_HERE = CURRENT_FOLDER
_SYSCALLS = {
    "open": _Syscall(2, None, lambda c, a: _open(c, _HERE, *a[:3]), Condition(1, _WRITING, any_bit=True)),
    "openat": _Syscall(257, 56, lambda c, a: _open(c, *a[:4]), Condition(2, _WRITING, any_bit=True)),
    "creat": _Syscall(85, None, lambda c, a: _open(c, _HERE, a[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, a[1])),
    "unlink": _Syscall(87, None, lambda c, a: Remove(_entry(c, _HERE, a[0]), False)),
    "rmdir": _Syscall(84, None, lambda c, a: Remove(_entry(c, _HERE, a[0]), True)),
    "unlinkat": _Syscall(263, 35, lambda c, a: Remove(_entry(c, *a[:2]), bool(a[2] & _AT_REMOVEDIR))),
    "rename": _Syscall(82, None, lambda c, a: _rename(c, _HERE, a[0], _HERE, a[1])),
    "renameat": _Syscall(264, 38, lambda c, a: _rename(c, *a[:4])),
    "renameat2": _Syscall(316, 276, lambda c, a: _rename(c, *a[:5])),
    "mkdir": _Syscall(83, None, lambda c, a: Make(c.resolve(_HERE, c.text(a[0]), False), stat.S_IFDIR)),
    "mkdirat": _Syscall(258, 34, lambda c, a: Make(c.resolve(a[0], c.text(a[1]), False), stat.S_IFDIR)),
    "mknod": _Syscall(133, None, lambda c, a: _mknod(c, _HERE, *a[:2])),
    "mknodat": _Syscall(259, 33, lambda c, a: _mknod(c, *a[:3])),
    "symlink": _Syscall(88, None, lambda c, a: Make(_name(c, _HERE, a[1]), stat.S_IFLNK, c.text(a[0]))),
    "symlinkat": _Syscall(266, 36, lambda c, a: Make(_name(c, *a[1:3]), stat.S_IFLNK, c.text(a[0]))),
    "link": _Syscall(86, None, lambda c, a: _link(c, _HERE, a[0], _HERE, a[1])),
    "linkat": _Syscall(265, 37, lambda c, a: _link(c, *a[:5])),
    "bind": _Syscall(49, 200, lambda c, a: _bind(c, *a[1:3])),
    "truncate": _Syscall(76, 45, lambda c, a: ChangeContent(_file(c, _HERE, a[0]))),
    "ftruncate": _Syscall(77, 46, lambda c, a: ChangeContent(_file(c, a[0], 0))),
    "fallocate": _Syscall(285, 47, lambda c, a: ChangeContent(_file(c, a[0], 0))),
    "fcntl": _Syscall(72, 25, lambda c, a: _set_flags(c, a[0], a[2]), Condition(1, fcntl.F_SETFL)),
    "utime": _Syscall(132, None, lambda c, a: ChangeTimes(_file(c, _HERE, a[0]))),
    "utimes": _Syscall(235, None, lambda c, a: ChangeTimes(_file(c, _HERE, a[0]))),
    "futimesat": _Syscall(261, None, lambda c, a: ChangeTimes(_file(c, *a[:2]))),
    "utimensat": _Syscall(280, 88, lambda c, a: ChangeTimes(_file(c, a[0], a[1], a[3]))),
    "chmod": _Syscall(90, None, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0]))),
    "fchmod": _Syscall(91, 52, lambda c, a: ChangeAttributes(_file(c, a[0], 0))),
    "fchmodat": _Syscall(268, 53, lambda c, a: ChangeAttributes(_file(c, *a[:2]))),
    "fchmodat2": _Syscall(452, 452, lambda c, a: ChangeAttributes(_file(c, a[0], a[1], a[3]))),
    "chown": _Syscall(92, None, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0]))),
    "lchown": _Syscall(94, None, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0], _AT_SYMLINK_NOFOLLOW))),
    "fchown": _Syscall(93, 55, lambda c, a: ChangeAttributes(_file(c, a[0], 0))),
    "fchownat": _Syscall(260, 54, lambda c, a: ChangeAttributes(_file(c, a[0], a[1], a[4]))),
    "setxattr": _Syscall(188, 5, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0]))),
    "lsetxattr": _Syscall(189, 6, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0], _AT_SYMLINK_NOFOLLOW))),
    "fsetxattr": _Syscall(190, 7, lambda c, a: ChangeAttributes(_file(c, a[0], 0))),
    "removexattr": _Syscall(197, 14, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0]))),
    "lremovexattr": _Syscall(198, 15, lambda c, a: ChangeAttributes(_file(c, _HERE, a[0], _AT_SYMLINK_NOFOLLOW))),
    "fremovexattr": _Syscall(199, 16, lambda c, a: ChangeAttributes(_file(c, a[0], 0))),
    "execve": _Syscall(59, 221, lambda c, a: _execute(c, _HERE, a[0])),
    "execveat": _Syscall(322, 281, lambda c, a: _execute(c, a[0], a[1], a[4])),
}
_BY_NUMBER = {
    number: syscall
    for syscall in _SYSCALLS.values()
    if (number := syscall.aarch64 if platform.machine() == "aarch64" else syscall.x86_64) is not None
}
STOPPED = {number: syscall.condition for number, syscall in _BY_NUMBER.items()}
# For a resumed run, of which the audit must know what it reads.
STOPPED_WITH_READS = STOPPED | {
    number: None for number, syscall in _BY_NUMBER.items() if syscall in (_SYSCALLS["open"], _SYSCALLS["openat"])
}
# io_uring_setup, openat2, setxattrat and removexattrat would get round the calls above. Programs do without them.
ABSENT = (425, 437, 463, 466)


def decode(caller: Caller, call: Notification) -> Request | None:
    """None if the call can change no file. An `OSError` is the one that the call would give."""
    return _BY_NUMBER[call.number].decode(caller, call.arguments)
