"""Runs in a parent: start ranks, relay their bytes to the controller, and leave no process behind.

A parent holds only libraries. It never runs a task and never decodes what a rank sends, so every rank starts alike.
"""

import contextlib
import os
import selectors
import shutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from rankwise.ranks.interpreter import exec_new_interpreter
from rankwise.ranks.leases import keepalive_is_released
from rankwise.ranks.libraries import Libraries
from rankwise.ranks.network import rank_variables
from rankwise.ranks.protocol import (
    INSPECT_SIGNAL,
    QUERY_BYTE,
    RELEASE_BYTE,
    STREAMS,
    Chunk,
    Command,
    Exited,
    Job,
    ParentIsStale,
    RankConfig,
    RankStart,
    Started,
    Startup,
    Stream,
)
from rankwise.ranks.rank_context import RankContext
from rankwise.ranks.reach import ALL_TESTS, LineTracer
from rankwise.ranks.variables import ReadVariables
from rankwise.system.processes import adopt_orphans, end_descendants, end_with_parent, kill_group

_POLL_SECONDS = 0.1


@dataclass
class _Child:
    """A rank that is running, with the parent's ends of its pipes."""

    rank: int
    pid: int
    commands: int
    pipes: dict[Stream, int]
    # Whether it has closed its `messages` stream, and so is about to exit.
    closing: bool = False


class Parent:
    """A parent process's main loop. Its methods that return a `RankStart` do so only in a forked rank."""

    def __init__(self, control: Connection, startup: Startup, variables: ReadVariables) -> None:
        self.control = control
        self.startup = startup
        self.libraries = Libraries(startup, variables)
        self.controller = os.getppid()
        self.children: list[_Child] = []
        self.job: Job | None = None
        self.selector = selectors.PollSelector()
        self.selector.register(control, selectors.EVENT_READ)

    def serve(self) -> RankContext:
        """Be the parent until the controller goes away. This returns only in a forked rank."""
        own_pid = os.getpid()
        try:
            adopt_orphans()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            # A rank that is inspected before it has installed its handler must not die of it.
            signal.signal(INSPECT_SIGNAL, signal.SIG_IGN)
            self.libraries.load_torch()
            if LineTracer.active:
                LineTracer.active.end()
            while os.getppid() == self.controller and not self.keepalive_has_ended():
                if start := self.poll():
                    return self.become_rank(start)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        if os.getpid() == own_pid:
            self.handle_command("kill")
            end_descendants()
            self.remove_files()
        os._exit(1)

    def keepalive_has_ended(self) -> bool:
        return self.startup.keepalive is not None and keepalive_is_released(self.startup.keepalive)

    def poll(self) -> RankStart | None:
        """Handle one round of output, requests and exits."""
        closing = any(child.closing for child in self.children)
        for key, _ in self.selector.select(0.001 if closing else _POLL_SECONDS):
            if key.data:
                self.relay(*key.data)
                continue
            request: Job | Command = self.control.recv()
            if not isinstance(request, Job):
                self.handle_command(request)
            elif start := self.start(request):
                return start
        self.reap()
        return None

    def start(self, job: Job) -> RankStart | None:
        if not (job.spawn or job.is_for_new_parent or self.libraries.is_valid_for(job.imports)):
            if job.configs:
                self.control.send(ParentIsStale())
            return None
        self.job = job if job.configs else None
        if LineTracer.active and self.libraries.lacks_any_of(job):
            LineTracer.active.begin(ALL_TESTS)
        self.libraries.load(job)
        if LineTracer.active:  # A parent is killed, and so must not hold a record open.
            LineTracer.active.end()
        for config in job.configs:
            if start := self.fork(config, job):
                return start
        return None

    def fork(self, config: RankConfig, job: Job) -> RankStart | None:
        pipes = {stream: os.pipe() for stream in STREAMS}
        commands, command_pipe = os.pipe()
        sys.stdout.flush()
        parent = os.getpid()
        pid = os.fork()
        child = _Child(config.rank, pid, command_pipe, {stream: ends[0] for stream, ends in pipes.items()})
        write_ends = {stream: ends[1] for stream, ends in pipes.items()}
        self.children.append(child)
        if pid == 0:
            os.setpgid(0, 0)
            end_with_parent(parent)
            os.dup2(write_ends["stdout"], 1)
            os.dup2(write_ends["stderr"], 2)
            environment = self.libraries.environment(job.imports)
            if not job.adopted:
                environment |= rank_variables(config, environment)
            return RankStart(
                self.startup, job, config, environment, write_ends["messages"], write_ends["stacks"], commands
            )
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Also here, so that the group exists whichever process runs first.
        for fd in (commands, *write_ends.values()):
            os.close(fd)
        for stream, pipe in child.pipes.items():
            os.set_blocking(pipe, False)
            self.selector.register(pipe, selectors.EVENT_READ, (child, stream))
        self.control.send(Started(child.rank, child.pid))
        return None

    def become_rank(self, start: RankStart) -> RankContext:
        self.control.close()
        for child in self.children:
            for fd in (child.commands, *child.pipes.values()):
                os.close(fd)
        if start.job.spawn or self.libraries.spawn_reason:
            exec_new_interpreter(replace(start, spawn_reason=None if start.job.spawn else self.libraries.spawn_reason))
        self.libraries.variables.stop()
        return RankContext(start, self.libraries.variables)

    def handle_command(self, command: Command) -> None:
        for child in self.children:
            with contextlib.suppress(OSError):
                if command == "kill":
                    os.killpg(child.pid, signal.SIGKILL)
                    os.kill(child.pid, signal.SIGKILL)
                elif command == "inspect":
                    os.kill(child.pid, INSPECT_SIGNAL)
                else:
                    os.write(child.commands, RELEASE_BYTE if command == "release" else QUERY_BYTE)

    def relay(self, child: _Child, stream: Stream) -> bool:
        """Pass a rank's bytes on to the controller. Returns whether there were any."""
        try:
            data = os.read(child.pipes[stream], 1 << 20)
        except BlockingIOError:
            return False
        if data:
            self.control.send(Chunk(child.rank, stream, data))
        else:
            self.close_pipe(child, stream)
            child.closing = child.closing or stream == "messages"
        return bool(data)

    def close_pipe(self, child: _Child, stream: Stream) -> None:
        pipe = child.pipes.pop(stream)
        self.selector.unregister(pipe)
        os.close(pipe)

    def reap(self) -> None:
        """Report the ranks that have exited, after ending what they started."""
        for child in list(self.children):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if not pid:
                continue
            exited = Exited(child.rank, os.waitstatus_to_exitcode(status), time.time())
            self.children.remove(child)
            kill_group(child.pid)
            if not self.children:
                end_descendants()
            for stream in list(child.pipes):
                self.relay(child, stream)  # One read empties a pipe.
                if stream in child.pipes:
                    self.close_pipe(child, stream)
            os.close(child.commands)
            self.control.send(exited)

    def remove_files(self) -> None:
        """Remove the job's files in place of a controller that is gone."""
        if self.job:
            config = self.job.configs[0]
            shutil.rmtree(config.folder if self.job.disposable else config.scratch, ignore_errors=True)
