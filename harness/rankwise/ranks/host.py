"""Runs in the controller: start this machine's parent processes, and talk to them."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Protocol

from rankwise.ranks import interpreter
from rankwise.ranks.protocol import Chunk, Command, Event, Exited, ImportState, Job, ParentIsStale, Started, Startup
from rankwise.ranks.rank_context import Entry, run_task
from rankwise.ranks.reach import LineTracer
from rankwise.system.processes import kill_group


class Host(Protocol):
    """Where a job's ranks run: one machine, or every node of a torchrun launch."""

    def send(self, command: Job | Command) -> None: ...

    def poll(self, seconds: float) -> list[Event]: ...

    def abandon(self) -> list[Event]:
        """End the job's ranks without their parents' help."""

    def close(self) -> None: ...


def this_startup(entry: Entry = run_task, keepalive: str | None = None) -> Startup:
    """This process's `Startup` as it is now. Ranks get that, whatever the process changes later."""
    recording = LineTracer.active.recording if LineTracer.active else None
    return Startup(
        dict(os.environ), os.getcwd(), tuple(sys.path), tuple(sys.argv), pickle.dumps(entry), keepalive, recording
    )


class _Parent:
    """The controller's handle on one parent process."""

    def __init__(self, startup: Startup, hash_seed: int, imports: ImportState) -> None:
        self.control, child_end = Pipe()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            interpreter.command("parent", str(child_end.fileno())),
            pass_fds=[child_end.fileno()],
            env=interpreter.with_hash_seed(startup.environment_in(imports), hash_seed),
            cwd=startup.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self.errors,
            # So it outlives a signal to the controller's group, and cleans up after it.
            start_new_session=True,
        )
        child_end.close()
        # Its part of the current job, and for each rank that has not exited, the process id once that is known.
        self.job: Job | None = None
        self.running: dict[int, int | None] = {}
        self.send((startup, imports))

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` reports the parent's death.
            self.control.send(message)

    def start(self, job: Job) -> None:
        self.job = job
        self.running = {config.rank: None for config in job.configs}
        self.send(job)

    def end(self) -> list[Event]:
        """End the parent and its ranks. Returns the events that report those ranks as lost."""
        for pid in filter(None, self.running.values()):
            kill_group(pid)
        self.control.close()
        if not any(self.running.values()):
            kill_group(self.process.pid)  # Nothing to clean up, and it may be deep in an import.
        try:
            self.process.wait(30)  # It may have gigabytes of scratch files to remove.
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        with self.errors:
            self.errors.seek(0)
            stderr_tail = self.errors.read()
        events: list[Event] = []
        for rank in self.running:
            events += [Chunk(rank, "stderr", stderr_tail), Exited(rank, None, time.time())]
        return events


class LocalHost:
    """This machine as a host. It keeps one parent for each hash seed, and replaces one that is dead or stale."""

    def __init__(self, startup: Startup) -> None:
        self._startup = startup
        self._parents: dict[int, _Parent] = {}
        self._job: Job | None = None

    def start_parents(self, hash_seeds: Iterable[int], imports: ImportState) -> None:
        for hash_seed in hash_seeds:
            # An idle parent says nothing, so anything to read is the end of the stream.
            if hash_seed in self._parents and self._parents[hash_seed].control.poll():
                self._parents.pop(hash_seed).end()
            if hash_seed not in self._parents:
                self._parents[hash_seed] = _Parent(self._startup, hash_seed, imports)

    def send(self, command: Job | Command) -> None:
        if not isinstance(command, Job):
            for parent in self._busy().values():
                parent.send(command)
            return
        self._job = command
        self.start_parents([config.hash_seed for config in command.configs], command.imports)
        # A parent with no rank in this job loads its libraries too, for the larger job that often follows.
        for hash_seed, parent in self._parents.items():
            configs = tuple(config for config in command.configs if config.hash_seed == hash_seed)
            has_new_imports = parent.job is None or parent.job.warm != command.warm
            if configs or has_new_imports:
                parent.start(replace(command, configs=configs, task=command.task if configs else b""))

    def poll(self, seconds: float) -> list[Event]:
        busy = self._busy()
        ready = wait([parent.control for parent in busy.values()], seconds)
        events = [event for seed, parent in busy.items() if parent.control in ready for event in self._receive(seed)]
        if events and not self._busy():
            self._remove_scratch()
        return events

    def _receive(self, hash_seed: int) -> list[Event]:
        parent = self._parents[hash_seed]
        try:
            event: Event | ParentIsStale = parent.control.recv()
        except (EOFError, OSError):
            return self._parents.pop(hash_seed).end()
        if isinstance(event, ParentIsStale):
            assert parent.job
            self._parents.pop(hash_seed).end()
            self.start_parents([hash_seed], parent.job.imports)
            self._parents[hash_seed].start(replace(parent.job, is_for_new_parent=True))
            return []
        if isinstance(event, Started):
            parent.running[event.rank] = event.pid
        elif isinstance(event, Exited):
            del parent.running[event.rank]
        return [event]

    def _busy(self) -> dict[int, _Parent]:
        return {hash_seed: parent for hash_seed, parent in self._parents.items() if parent.running}

    def _remove_scratch(self) -> None:
        if self._job:
            shutil.rmtree(self._job.configs[0].scratch, ignore_errors=True)

    def abandon(self) -> list[Event]:
        return [event for hash_seed in self._busy() for event in self._parents.pop(hash_seed).end()]

    def close(self) -> None:
        while self._parents:
            self._parents.popitem()[1].end()
