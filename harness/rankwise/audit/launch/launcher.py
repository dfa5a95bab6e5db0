"""The launcher: the audit's handle on its keeper, through which it runs commands."""

import contextlib
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from pathlib import Path

from rankwise.audit.launch.command import UNSUPPORTED
from rankwise.audit.launch.inject import environment_with_agent
from rankwise.audit.launch.protocol import End, Exited, Ready, Restore, Start
from rankwise.audit.launch.report import changed_files, describe_conflicts
from rankwise.audit.launch.seccomp import MACHINES
from rankwise.audit.launch.undo import Restored
from rankwise.audit.launch.uses import FileUses
from rankwise.audit.launch.watch import Outcome, Watch
from rankwise.audit.trace.spec import Focus, Run
from rankwise.records.errors import InternalError, UsageError
from rankwise.system.processes import adopt_orphans, end_descendants


class _KeeperDied(Exception):
    pass


class Launcher:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.working_folder = Path.cwd()
        # What the script changed, in any run, and is as it was again.
        self.files: set[str] = set()
        # About the files that another program changed too.
        self.conflicts: list[str] = []
        self._say = say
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
        self.records = Path(ready.records)
        for restored in ready.recovered:
            if files := changed_files(restored, self.working_folder):
                self._say(f"an earlier audit in this folder did not end; put back {', '.join(sorted(files))}")
            for line in describe_conflicts(restored, self.working_folder):
                self._say(line)

    def run(self, run: Run, timeout: float, show_step: Callable[[int], None]) -> tuple[Outcome, FileUses]:
        """Run a command until every rank has taken its steps, or it ends. Its files stay until `restore`."""
        self._status = None
        sees_reads = run.spec.focus is Focus.RESUME
        self._send(Start(run.spec.command, environment_with_agent(run), str(run.log), sees_reads))
        try:
            outcome = Watch(run, self._poll, show_step).until_done(timeout)
        finally:
            uses = self._end_run()
        return outcome, uses

    def restore(self) -> None:
        """Put back what the runs since the last call have changed."""
        if self._keeper.closed:
            return
        self._send(Restore())
        restored = self._receive()
        assert isinstance(restored, Restored)
        self.files |= changed_files(restored, self.working_folder)
        self.conflicts += describe_conflicts(restored, self.working_folder)

    def close(self) -> None:
        """The keeper ends whatever runs, and puts the files back, when it loses its connection."""
        self._keeper.close()
        self._process.wait()

    def _poll(self) -> int | None:
        if self._keeper.poll():
            exited = self._receive()
            assert isinstance(exited, Exited)
            self._status = exited.status
        return self._status

    def _end_run(self) -> FileUses:
        if self._keeper.closed:
            return FileUses()
        self._send(End())
        while not isinstance(uses := self._receive(), FileUses):
            pass
        return uses

    def _send(self, order: Start | End | Restore) -> None:
        with contextlib.suppress(ConnectionError):  # The next `_receive` says why the keeper has gone.
            self._keeper.send(order)

    def _receive(self) -> Ready | Exited | FileUses | Restored:
        try:
            answer: Ready | Exited | FileUses | Restored | UsageError | InternalError = self._keeper.recv()
        except (EOFError, ConnectionError):
            self._keeper.close()
            raise _KeeperDied from None
        if isinstance(answer, Exception):
            self._keeper.close()
            raise answer
        return answer


@contextlib.contextmanager
def open_launcher(say: Callable[[str], None]) -> Iterator[Launcher]:
    """When this ends, no process of the script's is left, and the files are as they were."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise UsageError(UNSUPPORTED.format(f"{platform.system()} on {platform.machine()}"))
    adopt_orphans()
    try:
        with contextlib.closing(Launcher(say)) as launcher:
            launcher.wait_until_ready()
            yield launcher
    except _KeeperDied:
        end_descendants()
        with contextlib.closing(Launcher(say)) as successor, contextlib.suppress(_KeeperDied):
            successor.wait_until_ready()
        raise UsageError("the process that keeps your files safe was killed, so the audit was stopped") from None
