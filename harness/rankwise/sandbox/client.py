"""The handle through which commands are run in the sandbox."""

import contextlib
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path

from rankwise.records.errors import UsageError
from rankwise.sandbox.network import OFFLINE
from rankwise.sandbox.protocol import CommandEnded, Discard, Discarded, Effects, End, Ready, Start
from rankwise.sandbox.seccomp import MACHINES, UNSUPPORTED
from rankwise.system.processes import adopt_orphans, end_descendants


class _KeeperDied(Exception):
    pass


class Sandbox:
    """Get one from `open_sandbox`. `start` a command, `poll` it, and `end` it.

    The next command sees the files of the last, until `discard`. The work is done by the keeper, a process in a session
    of its own, which ends the command and cleans up when its connection closes, however this process ends.
    """

    def __init__(self, allows_network: bool) -> None:
        self.allows_network = allows_network
        self._status: int | None = None
        self._keeper, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.keeper", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()

    def wait_until_ready(self) -> None:
        ready = self._receive()
        assert isinstance(ready, Ready)
        self.records, self.left_behind = Path(ready.records), ready.left_behind

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, sees_reads: bool = False
    ) -> None:
        """`log`, which gets the output, must be among the `records`."""
        offline = {} if self.allows_network else OFFLINE
        variables = {**environment, **{name: on for name, on in offline.items() if environment.get(name) != "disabled"}}
        self._status = None
        self._send(Start(tuple(command), variables, str(log), sees_reads, self.allows_network))

    def poll(self) -> int | None:
        """The command's exit status, once it has one."""
        if self._keeper.poll():
            exited = self._receive()
            assert isinstance(exited, CommandEnded)
            self._status = exited.status
        return self._status

    def end(self) -> Effects:
        """End all of the command's processes. It raises a `UsageError` if the run does not count."""
        if self._keeper.closed:
            return Effects()
        self._send(End())
        while not isinstance(activity := self._receive(), Effects):
            pass
        if activity.obstacle:
            raise UsageError(activity.obstacle)
        return activity

    def discard(self) -> Discarded:
        if self._keeper.closed:
            return Discarded()
        self._send(Discard())
        discarded = self._receive()
        assert isinstance(discarded, Discarded)
        return discarded

    def close(self) -> None:
        self._keeper.close()
        self._process.wait()

    def _send(self, order: Start | End | Discard) -> None:
        with contextlib.suppress(ConnectionError):  # The next `_receive` says why the keeper has gone.
            self._keeper.send(order)

    def _receive(self) -> object:
        try:
            answer = self._keeper.recv()
        except (EOFError, ConnectionError):
            self._keeper.close()
            raise _KeeperDied from None
        if isinstance(answer, Exception):
            self._keeper.close()
            raise answer
        return answer


@contextlib.contextmanager
def open_sandbox(allows_network: bool = False) -> Iterator[Sandbox]:
    """A sandbox for the current folder. At its end no process of a command is left, and nothing that one made."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise UsageError(UNSUPPORTED.format(f"{platform.system()} on {platform.machine()}"))
    adopt_orphans()
    try:
        with contextlib.closing(Sandbox(allows_network)) as sandbox:
            sandbox.wait_until_ready()
            yield sandbox
    except _KeeperDied:
        end_descendants()
        with contextlib.closing(Sandbox(allows_network)) as successor, contextlib.suppress(_KeeperDied):
            successor.wait_until_ready()
        raise UsageError("the sandbox's process was killed, so the audit was stopped") from None
