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

from rankwise.ranks.interpreter import restart_as_new
from rankwise.ranks.leases import lifeline_is_cut
from rankwise.ranks.libraries import Libraries
from rankwise.ranks.network import rank_variables
from rankwise.ranks.protocol import (
    INSPECT_SIGNAL,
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
from rankwise.ranks.variables import ReadVariables
from rankwise.system.processes import adopt_orphans, end_descendants, end_with_parent, kill_group

_POLL_SECONDS = 0.1


@dataclass
class _Child:
    rank: int
    pid: int
    orders: int
    pipes: dict[Stream, int]
    closing: bool = False


class Parent:
    def __init__(self, control: Connection, startup: Startup, variables: ReadVariables) -> None:
        self.control, self.startup = control, startup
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
            while os.getppid() == self.controller and not self.is_cut_off():
                if start := self.take_turn():
                    return self.become_rank(start)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        if os.getpid() == own_pid:
            self.obey("kill")
            end_descendants()
            self.remove_files()
        os._exit(1)

    def is_cut_off(self) -> bool:
        return self.startup.lifeline is not None and lifeline_is_cut(self.startup.lifeline)

    def take_turn(self) -> RankStart | None:
        closing = any(child.closing for child in self.children)
        for key, _ in self.selector.select(0.001 if closing else _POLL_SECONDS):
            if key.data:
                self.relay(*key.data)
            elif not isinstance(command := self.control.recv(), Job):
                self.obey(command)
            elif start := self.start(command):
                return start
        self.reap()
        return None

    def start(self, job: Job) -> RankStart | None:
        if not (job.spawn or job.is_for_new_parent or self.libraries.suit(job.imports)):
            if job.configs:
                self.control.send(ParentIsStale())
            return None
        self.job = job if job.configs else None
        self.libraries.load(job)
        for config in job.configs:
            if start := self.fork(config, job):
                return start
        return None

    def fork(self, config: RankConfig, job: Job) -> RankStart | None:
        pipes = {stream: os.pipe() for stream in STREAMS}
        orders, give_orders = os.pipe()
        sys.stdout.flush()
        parent = os.getpid()
        pid = os.fork()
        child = _Child(config.rank, pid, give_orders, {stream: ends[0] for stream, ends in pipes.items()})
        outlets = {stream: ends[1] for stream, ends in pipes.items()}
        self.children.append(child)
        if pid == 0:
            os.setpgid(0, 0)
            end_with_parent(parent)
            os.dup2(outlets["stdout"], 1)
            os.dup2(outlets["stderr"], 2)
            environment = self.libraries.environment(job.imports)
            environment |= rank_variables(config, environment) if job.describes_seat else {}
            return RankStart(self.startup, job, config, environment, outlets["messages"], outlets["stacks"], orders)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Also here, so that the group exists whichever process runs first.
        for fd in (orders, *outlets.values()):
            os.close(fd)
        for stream, pipe in child.pipes.items():
            os.set_blocking(pipe, False)
            self.selector.register(pipe, selectors.EVENT_READ, (child, stream))
        self.control.send(Started(child.rank, child.pid))
        return None

    def become_rank(self, start: RankStart) -> RankContext:
        self.control.close()
        for child in self.children:
            for fd in (child.orders, *child.pipes.values()):
                os.close(fd)
        if start.job.spawn or self.libraries.fork_hazard:
            restart_as_new(replace(start, spawn_reason=None if start.job.spawn else self.libraries.fork_hazard))
        self.libraries.variables.stop()
        return RankContext(start, self.libraries.variables)

    def obey(self, order: Command) -> None:
        for child in self.children:
            with contextlib.suppress(OSError):
                if order == "kill":
                    os.killpg(child.pid, signal.SIGKILL)
                    os.kill(child.pid, signal.SIGKILL)
                elif order == "inspect":
                    os.kill(child.pid, INSPECT_SIGNAL)
                    os.write(child.orders, b"i")
                else:
                    os.write(child.orders, b"r" if order == "release" else b"i")

    def relay(self, child: _Child, stream: Stream) -> bool:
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
            os.close(child.orders)
            self.control.send(exited)

    def remove_files(self) -> None:
        """When the controller is gone, which would else do it."""
        if self.job:
            config = self.job.configs[0]
            shutil.rmtree(config.folder if self.job.disposable else config.scratch, ignore_errors=True)
