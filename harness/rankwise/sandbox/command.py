"""A running command, inside the keeper: its processes under the filter, and the answers to their calls."""

import os
import queue
import resource
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from rankwise.records.errors import UsageError
from rankwise.sandbox import disks, syscalls
from rankwise.sandbox.calls import RunState
from rankwise.sandbox.files import Files
from rankwise.sandbox.network import Network
from rankwise.sandbox.protocol import PROBE, Effects, Start
from rankwise.sandbox.seccomp import UNSUPPORTED, Listener, install_filter
from rankwise.sandbox.supervisor import CallSupervisor
from rankwise.sandbox.uses import FileUses
from rankwise.system.processes import end_descendants, end_with_parent


class Command:
    """A command under the filter. It starts at once, gets on only while `serve` runs, and must be given an `end`."""

    def __init__(self, start: Start, files: Files) -> None:
        self._files = files
        files.uses = FileUses()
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
        self._network = None if start.allows_network else Network()
        self._supervisor = CallSupervisor(RunState(self._listener, files, self._network, start.sees_reads))
        self._obstacle: str | None = None
        self._umask = os.umask(0o077)  # The supervisor takes each caller's.

    def serve(self, other: int, seconds: float) -> int | None:
        """Answer calls until `other` can be read or the time is up. It returns the command's exit status, once."""
        poll, calls = select.poll(), [(self._listener.descriptor, select.POLLIN)]
        for descriptor in (other, self._listener.descriptor):
            poll.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + seconds
        try:
            while not self._obstacle and (left := deadline - time.monotonic()) > 0 and poll.poll(left * 1000) == calls:
                if call := self._listener.receive():
                    self._supervisor.answer(call)
            return self._status()
        except UsageError as refusal:
            self._obstacle = str(refusal)
            end_descendants()
            return -signal.SIGKILL

    def _status(self) -> int | None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    if complaint := self._channel.recv(1 << 16):
                        raise UsageError(complaint.decode(errors="replace"))
                    return os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            time.sleep(0.005)  # With no process left, the listener is always ready.
        return None

    def end(self) -> Effects:
        """No call is answered from here on, so no shell gets to its next command."""
        end_descendants()
        self._supervisor.close()
        self._channel.close()
        os.umask(self._umask)
        uses, ledger = self._files.uses, self._files.ledger
        uses.finish()
        folders = {ledger.records: os.path.dirname(ledger.records), **ledger.stores}
        full = (str(disks.full_disk(folder)) for store, folder in folders.items() if disks.takes_no_more(store))
        refused = tuple(self._network.refused) if self._network else ()
        obstacle = self._obstacle or next(full, None)
        return Effects(uses.written, uses.read, frozenset(self._files.shadowed), refused, obstacle)


def _become_command(start: Start, channel: socket.socket, keeper: int) -> NoReturn:
    """Install the filter in the fork and exec. It sends the listener, and then nothing unless the exec fails."""
    is_filtered = False
    try:
        os.setsid()
        end_with_parent(keeper)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The kernel would write a dump past the filter.
        log = os.open(start.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _filter_and_send_listener(channel)
        os.close(os.open(PROBE, os.O_WRONLY))
        is_filtered = True
        os.execvpe(start.command[0], start.command, start.environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        complaint = f"cannot run {start.command[0]}: {cause}" if is_filtered else UNSUPPORTED.format(cause)
        channel.send(complaint.encode(errors="replace"))
    finally:
        os._exit(127)


def _filter_and_send_listener(channel: socket.socket) -> None:
    """The filter stops `sendmsg` too. It holds for one thread and its descendants, so an earlier thread sends."""
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    sender = threading.Thread(target=lambda: socket.send_fds(channel, [b"listener"], [listeners.get()]), daemon=True)
    sender.start()
    stopped = {number: syscall.conditions for number, syscall in syscalls.BY_NUMBER.items()}
    listener = install_filter(stopped, syscalls.ABSENT)
    listeners.put(listener)
    sender.join()
    os.close(listener)
