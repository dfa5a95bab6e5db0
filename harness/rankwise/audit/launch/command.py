"""A running command, inside the keeper: its processes under the filter, and the answers to their calls."""

import contextlib
import os
import resource
import select
import signal
import socket
from typing import NoReturn

from rankwise.audit.launch import syscalls
from rankwise.audit.launch.caches import Caches
from rankwise.audit.launch.folder import WorkingFolder
from rankwise.audit.launch.guard import Guard
from rankwise.audit.launch.originals import Originals
from rankwise.audit.launch.protocol import Start
from rankwise.audit.launch.seccomp import Listener, install_filter
from rankwise.audit.launch.uses import FileUses
from rankwise.audit.launch.writers import Writers
from rankwise.audit.trace.spec import KEEPER_PROBE
from rankwise.records.errors import UsageError
from rankwise.system.processes import end_descendants, end_with_parent

UNSUPPORTED = (
    "audit cannot keep your files safe on this system ({}), so it has run nothing. It needs seccomp's notifications,"
    " as in Linux 5.9 or later on x86-64 or Arm, in a default container too; gVisor lacks them"
)
# The script gets the user's limit. The keeper holds the open files of all its processes, and takes what it may.
_USERS_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


class GuardedCommand:
    def __init__(self, start: Start, folder: WorkingFolder, caches: Caches) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_USERS_LIMIT[1], _USERS_LIMIT[1]))
        self.writers = Writers(folder.journal)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        keeper = os.getpid()
        # Not `subprocess`: it would wait for the exec, which waits for this process's answer.
        self._pid = os.fork()
        if self._pid == 0:
            _become_command(start, theirs, keeper)
        theirs.close()
        complaint, descriptors, _, _ = socket.recv_fds(self._channel, 1 << 16, 1)
        if not descriptors:
            os.waitpid(self._pid, 0)
            raise UsageError(complaint.decode(errors="replace") or UNSUPPORTED.format("seccomp is forbidden"))
        self._listener = Listener(descriptors[0])
        originals = Originals(folder.journal, folder.stores)
        self._guard = Guard(self._listener, originals, self.writers, caches, folder.records)
        self._has_callers = True

    def serve(self, other: int, seconds: float) -> None:
        """Answer one call, or return once `other` can be read or the time is up."""
        poll = select.poll()
        for descriptor in (other, self.writers.events, *([self._listener.descriptor] if self._has_callers else [])):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(seconds * 1000))
        self.writers.catch_up()
        events = ready.get(self._listener.descriptor, 0)
        if events & select.POLLIN:
            if call := self._listener.receive():
                self._guard.answer(call)
        elif events & select.POLLHUP:
            self._has_callers = False

    def status(self) -> int | None:
        """The command's exit status, once."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    if complaint := self._channel.recv(1 << 16):
                        raise UsageError(complaint.decode(errors="replace"))
                    return os.waitstatus_to_exitcode(ended[1])
        return None

    def end(self) -> FileUses:
        """No call is answered from here on, so no shell gets to its next command."""
        end_descendants()
        os.close(self._listener.descriptor)
        self._channel.close()
        with contextlib.suppress(OSError):  # With a full disk, the journal cannot take its last lines.
            self.writers.finish()
        self._guard.uses.finish()
        return self._guard.uses


def _become_command(start: Start, channel: socket.socket, keeper: int) -> NoReturn:
    """In the fork. It sends the listener, and then nothing unless the command cannot be run."""
    is_guarded = False
    try:
        os.setsid()
        end_with_parent(keeper)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        log = os.open(start.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        listener = install_filter(
            syscalls.STOPPED_WITH_READS if start.sees_reads else syscalls.STOPPED, syscalls.ABSENT
        )
        socket.send_fds(channel, [b"listener"], [listener])
        os.close(listener)
        os.close(os.open(KEEPER_PROBE, os.O_WRONLY))
        resource.setrlimit(resource.RLIMIT_NOFILE, _USERS_LIMIT)
        is_guarded = True
        os.execvpe(start.command[0], start.command, start.environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        complaint = f"cannot run {start.command[0]}: {cause}" if is_guarded else UNSUPPORTED.format(cause)
        channel.send(complaint.encode(errors="replace"))
    finally:
        os._exit(127)
