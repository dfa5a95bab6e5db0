"""End the processes that this one has started, and let none outlive it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_IS_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None)


def end_with_parent(parent: int) -> None:
    """Make this new child die when the process `parent` does, or now if it already has."""
    if _IS_LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def kill_group(pid: int) -> None:
    """Kill the process group that `pid` leads, if it still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


@contextlib.contextmanager
def killing_group_on_exit(pid: int) -> Iterator[None]:
    """Kill the process group that `pid` leads when the block ends, or when this process dies, even of SIGKILL.

    This is for another program's processes, which do not call `end_with_parent`.
    """
    # The shell's `read` returns when the pipe closes, which it does however this process ends.
    watchdog = ["sh", "-c", 'read _; kill -s KILL -- "-$0" 2>/dev/null', str(pid)]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield
        finally:
            kill_group(pid)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, so that `end_descendants` finds it."""
    if _IS_LINUX:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    """Kill and reap every descendant of this process. Only Linux lists them; elsewhere this does nothing."""
    if not _IS_LINUX:
        return
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while True:
            reaped, _ = os.waitpid(-1, os.WNOHANG)
            if reaped:
                continue
            for pid in _descendants():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            os.waitpid(-1, 0)


def _descendants() -> list[int]:
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            stat = Path("/proc", name, "stat").read_bytes()
        except OSError:  # It has just ended.
            continue
        # The line is `PID (NAME) STATE PARENT ...`, and NAME may hold any character.
        parent = int(stat.rpartition(b")")[2].split()[1])
        children[parent].append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found
