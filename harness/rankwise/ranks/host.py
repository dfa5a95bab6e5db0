"""Runs in the controller: its handle on this machine's parent process."""

import atexit
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
import warnings
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Protocol

import psutil

from rankwise.ranks import parent
from rankwise.ranks.processes import kill_group
from rankwise.ranks.protocol import Event, Exited, Order, Start, Started


class Host(Protocol):
    """Where a job's ranks run: one machine, or every node of a torchrun launch."""

    def send(self, command: Start | Order) -> None: ...

    def poll(self, seconds: float) -> list[Event]: ...

    def abandon(self) -> list[Event]:
        """End the job's ranks without their parent's help."""

    def close(self) -> None: ...


class LocalHost:
    """A warm parent is forked at once. If it dies, or may not be forked, ranks start as new interpreters."""

    def __init__(self, warm: bool, lifeline: str | None = None) -> None:
        self._lifeline = lifeline
        # Later ranks get these, not what tests in this process have made of them.
        self._environment, self._cwd, self._path = dict(os.environ), os.getcwd(), list(sys.path)
        self._control: Connection | None = None
        self._running: dict[int, int | None] = {}
        if warm:
            self._fork_parent()

    def _fork_parent(self) -> None:
        self._control, theirs = Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or extension modules report their frozen objects as leaks.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which the parent never relies on.
            pid = os.fork()
        if pid == 0:
            self._control.close()
            parent.serve(theirs, warm=True, lifeline=self._lifeline)
        theirs.close()
        self._parent = psutil.Process(pid)

    def _start_cold_parent(self) -> None:
        self._control, theirs = Pipe()
        self._parent = psutil.Popen(
            [sys.executable, "-P", "-m", parent.__name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=self._environment,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        self._control.send((self._path, self._lifeline))

    def send(self, command: Start | Order) -> None:
        if isinstance(command, Start):
            # An idle parent says nothing, so anything to read is the end of the stream.
            if self._control is not None and self._control.poll():
                self.abandon()
            if self._control is None:
                self._start_cold_parent()
            self._running = {seat.rank: None for seat in command.seats}
        if self._control is not None:
            with contextlib.suppress(ConnectionError):  # `poll` reports the parent's death.
                self._control.send(command)

    def poll(self, seconds: float) -> list[Event]:
        if self._control is None:
            time.sleep(seconds)
            return []
        try:
            if not self._control.poll(seconds):
                return []
            event: Event = self._control.recv()
        except (EOFError, OSError):
            return self.abandon()
        if isinstance(event, Started):
            self._running[event.rank] = event.pid
        elif isinstance(event, Exited):
            del self._running[event.rank]
        return [event]

    def abandon(self) -> list[Event]:
        for pid in filter(None, self._running.values()):
            kill_group(pid)
        lost: list[Event] = [Exited(rank, None, time.time()) for rank in self._running]
        self.close()
        self._running = {}
        return lost

    def close(self) -> None:
        if self._control is None:
            return
        self._control.close()
        self._control = None
        with contextlib.suppress(psutil.NoSuchProcess):
            if not self._running:
                self._parent.send_signal(signal.SIGKILL)  # Nothing to clean up, and it may be deep in an import.
            try:
                self._parent.wait(30)  # It may have gigabytes of scratch files to remove.
            except psutil.TimeoutExpired:
                self._parent.kill()
                self._parent.wait()
