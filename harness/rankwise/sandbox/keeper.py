"""The keeper: the process that runs commands in the sandbox, and cleans up after them. It outlives its client."""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from rankwise.records.errors import InternalError, UsageError
from rankwise.sandbox import disks
from rankwise.sandbox.caches import Caches
from rankwise.sandbox.command import Command
from rankwise.sandbox.files import Files
from rankwise.sandbox.ledger import Ledger
from rankwise.sandbox.protocol import CommandEnded, Discard, Discarded, Effects, End, Ready, Start
from rankwise.system.processes import adopt_orphans, end_descendants

_POLL_SECONDS = 0.02


class _Keeper:
    def __init__(self, client: Connection) -> None:
        self.client = client
        self.command: Command | None = None
        self.is_stopping = False
        # A scheduler signals every process of a job. Dying of that would leave the script's new files behind.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, self._stop)
        signal.signal(signal.SIGIO, lambda *_: None)  # Another program has met the ledger's lease.
        self.caches = Caches(Path.cwd())
        self.ledger = Ledger(os.getcwd())
        self.files = self._new_files()

    def _stop(self, number: int, frame: object) -> None:
        self.is_stopping = True

    def _new_files(self) -> Files:
        return Files(self.ledger, self.caches, lambda: self.is_stopping or self.client.poll())

    def serve(self) -> None:
        self.client.send(Ready(self.ledger.records, self.ledger.left_behind))
        while not self.is_stopping:
            if self.command and (status := self.command.serve(self.client.fileno(), _POLL_SECONDS)) is not None:
                self.client.send(CommandEnded(status))
            if self.client.poll(0 if self.command else _POLL_SECONDS):
                self._obey(self.client.recv())
        raise UsageError("the audit was ended by a signal")

    def _obey(self, order: Start | End | Discard) -> None:
        if isinstance(order, Start):
            self.command = Command(order, self.files)
        elif isinstance(order, End):
            command, self.command = self.command, None
            self.client.send(command.end() if command else Effects())
        else:
            changed, self.files = self.files.changed, self._new_files()
            self.client.send(Discarded(changed, self.ledger.clear()))


def _keep(client: Connection) -> None:
    keeper = _Keeper(client)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            keeper.serve()
    finally:
        end_descendants()
        keeper.ledger.release()


def main() -> None:
    client = Connection(int(sys.argv[1]))
    os.set_inheritable(client.fileno(), False)
    adopt_orphans()
    failure: Exception
    try:
        return _keep(client)
    except UsageError as error:
        failure = error
    except OSError as error:
        folder = os.path.dirname(error.filename) if error.filename else os.getcwd()
        failure = disks.full_disk(folder) if error.errno in disks.FULL else UsageError(f"the sandbox failed: {error}")
    except Exception as error:
        failure = InternalError.of(repr(error), traceback.format_exc())
    with contextlib.suppress(OSError):
        client.send(failure)


if __name__ == "__main__":
    main()
