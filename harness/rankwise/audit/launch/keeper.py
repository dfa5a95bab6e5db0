"""The keeper: the process that runs the command and puts the files back. It outlives the launcher."""

import contextlib
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from rankwise.audit.launch.caches import Caches
from rankwise.audit.launch.command import GuardedCommand
from rankwise.audit.launch.folder import WorkingFolder
from rankwise.audit.launch.protocol import End, Exited, Ready, Restore, Start
from rankwise.audit.launch.report import describe_conflicts
from rankwise.audit.launch.undo import Restored
from rankwise.audit.launch.uses import FileUses
from rankwise.records.errors import InternalError, UsageError
from rankwise.system.processes import adopt_orphans

_POLL_SECONDS, _SYNC_SECONDS = 0.05, 1.0


class _Keeper:
    def __init__(self, launcher: Connection) -> None:
        self.launcher = launcher
        self.run: GuardedCommand | None = None
        self.has_changes = False
        self.is_stopping = False
        # A scheduler signals every process of a job. Dying of that would leave the script's files in place.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, self._stop)
        self.folder = WorkingFolder(Path.cwd())
        self.caches = Caches(self.folder.path)

    def _stop(self, number: int, frame: object) -> None:
        self.is_stopping = True

    def serve(self) -> None:
        self.launcher.send(Ready(self.folder.records, self.folder.recovered))
        synced_at = time.monotonic()
        while not self.is_stopping:
            if self.run:
                self.run.serve(self.launcher.fileno(), _POLL_SECONDS)
                if (status := self.run.status()) is not None:
                    self.launcher.send(Exited(status))
            if self.launcher.poll(0 if self.run else _POLL_SECONDS):
                self._obey(self.launcher.recv())
            if time.monotonic() > synced_at + _SYNC_SECONDS:
                self.folder.show_life()
                synced_at = time.monotonic()
        raise UsageError("the audit was ended by a signal")

    def _obey(self, order: Start | End | Restore) -> None:
        if isinstance(order, Start):
            self.run = GuardedCommand(order, self.folder, self.caches)
            self.has_changes = True
        elif isinstance(order, End):
            self.launcher.send(self.end_run())
        else:
            self.launcher.send(self.restore())

    def end_run(self) -> FileUses:
        run = self.run
        self.run = None
        return run.end() if run else FileUses()

    def restore(self) -> Restored:
        if not self.has_changes:
            return Restored()
        self.has_changes = False
        restored = self.folder.restore()
        # Said here, since the launcher may be gone or may reach no verdict.
        for line in describe_conflicts(restored, self.folder.path):
            _say(line)
        return restored


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rankwise: {text}\n".encode(errors="replace"))


def _keep(launcher: Connection) -> None:
    keeper = _Keeper(launcher)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            keeper.serve()
    finally:
        try:
            keeper.end_run()
            keeper.restore()
        finally:
            keeper.folder.release()


def main() -> None:
    launcher = Connection(int(sys.argv[1]))
    os.set_inheritable(launcher.fileno(), False)
    adopt_orphans()
    failure: Exception
    try:
        return _keep(launcher)
    except UsageError as error:
        failure = error
    except OSError as error:
        failure = UsageError(f"cannot keep your files safe, so the audit was stopped: {error}")
    except Exception as error:
        failure = InternalError.of(repr(error), traceback.format_exc())
    try:
        launcher.send(failure)
    except OSError:
        _say(str(failure))


if __name__ == "__main__":
    main()
