"""The system calls that the sandbox stops, and how their arguments reach `SystemCall`."""

import os
import platform
from collections.abc import Callable
from typing import NamedTuple

from rankwise.sandbox.caller import CURRENT_FOLDER as HERE
from rankwise.sandbox.calls import EMPTY_PATH, NO_FOLLOW, REMOVE_FOLDER, Result, SystemCall
from rankwise.sandbox.seccomp import Condition
from rankwise.sandbox.shortcuts import UNSTOPPED

_IS_ARM = platform.machine() == "aarch64"
_STAT_BYTES, _STATX_BYTES, _STATFS_BYTES = 128 if _IS_ARM else 144, 256, 120
# FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR and FS_IOC_SETVERSION, as of chattr, work on a file that is open for reading.
_ATTRIBUTE_REQUESTS = (0x40086602, 0x401C5820, 0x40087602)


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    handle: Callable[[SystemCall, tuple[int, ...]], Result]
    conditions: tuple[Condition, ...] = ()


def _pretend(call: SystemCall, arguments: tuple[int, ...]) -> Result:
    """Owners and extended attributes are never set."""
    return 0


def _given(argument: int) -> tuple[Condition, ...]:
    return (Condition(argument, (0,), unless=True),)


def _by_path(flags: int) -> tuple[Condition, ...]:
    """glibc asks about an open file with these calls too."""
    return Condition(flags, (EMPTY_PATH,), any_bit=True, unless=True), Condition(0, (UNSTOPPED,), unless=True)


_SYSCALLS = {
    "open": Syscall(2, None, lambda c, a: c.open(HERE, *a[:3])),
    "openat": Syscall(257, 56, lambda c, a: c.open(*a[:4])),
    "creat": Syscall(85, None, lambda c, a: c.open(HERE, a[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, a[1])),
    "stat": Syscall(4, None, lambda c, a: c.look(0, 0, (1, _STAT_BYTES))),
    "lstat": Syscall(6, None, lambda c, a: c.look(0, NO_FOLLOW, (1, _STAT_BYTES))),
    "newfstatat": Syscall(262, 79, lambda c, a: c.look(1, a[3], (2, _STAT_BYTES)), _by_path(3)),
    "statx": Syscall(332, 291, lambda c, a: c.look(1, a[2], (4, _STATX_BYTES)), _by_path(2)),
    "statfs": Syscall(137, 43, lambda c, a: c.look(0, 0, (1, _STATFS_BYTES))),
    "access": Syscall(21, None, lambda c, a: c.look(0)),
    "faccessat": Syscall(269, 48, lambda c, a: c.look(1)),
    "faccessat2": Syscall(439, 439, lambda c, a: c.look(1, a[3])),
    "readlink": Syscall(89, None, lambda c, a: c.look(0, NO_FOLLOW, (1, 0))),
    "readlinkat": Syscall(267, 78, lambda c, a: c.look(1, NO_FOLLOW, (2, 0))),
    "getxattr": Syscall(191, 8, lambda c, a: c.look(0, 0, (2, 0), name=1)),
    "lgetxattr": Syscall(192, 9, lambda c, a: c.look(0, NO_FOLLOW, (2, 0), name=1)),
    "listxattr": Syscall(194, 11, lambda c, a: c.look(0, 0, (1, 0))),
    "llistxattr": Syscall(195, 12, lambda c, a: c.look(0, NO_FOLLOW, (1, 0))),
    "getdents64": Syscall(217, 61, lambda c, a: c.list_folder(*a[:3])),
    "chdir": Syscall(80, 49, lambda c, a: c.enter(a[0])),
    "execve": Syscall(59, 221, lambda c, a: c.execute(HERE, a[0])),
    "execveat": Syscall(322, 281, lambda c, a: c.execute(*a[:2])),
    "unlink": Syscall(87, None, lambda c, a: c.remove(HERE, a[0])),
    "rmdir": Syscall(84, None, lambda c, a: c.remove(HERE, a[0], REMOVE_FOLDER)),
    "unlinkat": Syscall(263, 35, lambda c, a: c.remove(*a[:3])),
    "rename": Syscall(82, None, lambda c, a: c.rename(HERE, a[0], HERE, a[1])),
    "renameat": Syscall(264, 38, lambda c, a: c.rename(*a[:4])),
    "renameat2": Syscall(316, 276, lambda c, a: c.rename(*a[:5])),
    "mkdir": Syscall(83, None, lambda c, a: c.make_folder(HERE, *a[:2])),
    "mkdirat": Syscall(258, 34, lambda c, a: c.make_folder(*a[:3])),
    "mknod": Syscall(133, None, lambda c, a: c.make_node(HERE, *a[:2])),
    "mknodat": Syscall(259, 33, lambda c, a: c.make_node(*a[:3])),
    "symlink": Syscall(88, None, lambda c, a: c.make_link(a[0], HERE, a[1])),
    "symlinkat": Syscall(266, 36, lambda c, a: c.make_link(*a[:3])),
    "link": Syscall(86, None, lambda c, a: c.link(HERE, a[0], HERE, a[1])),
    "linkat": Syscall(265, 37, lambda c, a: c.link(*a[:5])),
    "truncate": Syscall(76, 45, lambda c, a: c.truncate(*a[:2])),
    "utime": Syscall(132, None, lambda c, a: c.set_attributes(0, times=16)),
    "utimes": Syscall(235, None, lambda c, a: c.set_attributes(0, times=32)),
    "futimesat": Syscall(261, None, lambda c, a: c.set_attributes(1, times=32)),
    "utimensat": Syscall(280, 88, lambda c, a: c.set_attributes(1, a[3], times=32)),
    "chmod": Syscall(90, None, lambda c, a: c.set_attributes(0)),
    "fchmodat": Syscall(268, 53, lambda c, a: c.set_attributes(1)),
    "fchmodat2": Syscall(452, 452, lambda c, a: c.set_attributes(1, a[3])),
    "fchmod": Syscall(91, 52, lambda c, a: c.set_attributes_of_open_file(a[0])),
    "fchown": Syscall(93, 55, lambda c, a: c.set_attributes_of_open_file(a[0])),
    "fsetxattr": Syscall(190, 7, lambda c, a: c.set_attributes_of_open_file(a[0])),
    "fremovexattr": Syscall(199, 16, lambda c, a: c.set_attributes_of_open_file(a[0])),
    "ioctl": Syscall(16, 29, lambda c, a: c.set_attributes_of_open_file(a[0]), (Condition(1, _ATTRIBUTE_REQUESTS),)),
    "chown": Syscall(92, None, _pretend),
    "lchown": Syscall(94, None, _pretend),
    "fchownat": Syscall(260, 54, _pretend),
    "setxattr": Syscall(188, 5, _pretend),
    "lsetxattr": Syscall(189, 6, _pretend),
    "removexattr": Syscall(197, 14, _pretend),
    "lremovexattr": Syscall(198, 15, _pretend),
    "bind": Syscall(49, 200, lambda c, a: c.bind(*a[:3])),
    "listen": Syscall(50, 201, lambda c, a: c.listen(a[0])),
    "connect": Syscall(42, 203, lambda c, a: c.connect(*a[:3])),
    "sendto": Syscall(44, 206, lambda c, a: c.connect(a[0], a[4], a[5]), _given(5)),
    "sendmsg": Syscall(46, 211, lambda c, a: c.send(*a[:2])),
    "sendmmsg": Syscall(307, 269, lambda c, a: c.send(*a[:3])),
    "rt_sigaction": Syscall(13, 134, lambda c, a: c.set_handler(a[1]), _given(1)),
}
BY_NUMBER = {
    number: syscall
    for syscall in _SYSCALLS.values()
    if (number := syscall.aarch64 if _IS_ARM else syscall.x86_64) is not None
}
# open_by_handle_at, io_uring_setup, openat2, setxattrat, removexattrat and file_setattr would get round the calls
# above. Programs do without them.
ABSENT = (265 if _IS_ARM else 304, 425, 437, 463, 466, 469)
