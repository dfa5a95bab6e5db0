"""Runs in the parent: start ranks, relay their bytes to the controller, and leave no process behind.

The parent never runs a task and never decodes what a rank sends, so every rank starts from the same state.
"""

import contextlib
import gc
import os
import pickle
import selectors
import shutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from rankwise.ranks import member
from rankwise.ranks.leases import lifeline_is_cut
from rankwise.ranks.processes import adopt_orphans, end_descendants, end_with_parent, kill_group
from rankwise.ranks.protocol import STREAMS, Chunk, Exited, Order, Seat, Start, Started, Stream

_POLL_SECONDS = 0.1


@dataclass
class _Child:
    rank: int
    pid: int
    orders: int
    pipes: dict[Stream, int]
    closing: bool = False


class _Parent:
    def __init__(self, control: Connection, warm: bool, lifeline: str | None) -> None:
        self.control = control
        self.warm = warm
        self.lifeline = lifeline
        self.controller = os.getppid()
        self.children: list[_Child] = []
        self.job: Start | None = None
        self.selector = selectors.PollSelector()
        self.selector.register(control, selectors.EVENT_READ)

    def serve(self) -> None:
        while os.getppid() == self.controller and not (self.lifeline and lifeline_is_cut(self.lifeline)):
            closing = any(child.closing for child in self.children)
            for key, _ in self.selector.select(0.001 if closing else _POLL_SECONDS):
                if key.data:
                    self.relay(*key.data)
                elif isinstance(command := self.control.recv(), Start):
                    self.start(command)
                else:
                    self.obey(command)
            self.reap()

    def start(self, job: Start) -> None:
        self.job = job
        if self.warm and not job.spawn:
            from rankwise.internals.startup import warm_up

            gc.disable()  # Imports make many objects and little garbage.
            for part in ("rankwise.internals.flight_recorder", *job.warm):
                warm_up(part)
            gc.freeze()
            gc.enable()
        for seat in job.seats:
            child = self.fork(seat, job)
            self.children.append(child)
            for stream, pipe in child.pipes.items():
                os.set_blocking(pipe, False)
                self.selector.register(pipe, selectors.EVENT_READ, (child, stream))
            self.control.send(Started(child.rank, child.pid))

    def fork(self, seat: Seat, job: Start) -> _Child:
        pipes = {stream: os.pipe() for stream in STREAMS}
        orders, give_orders = os.pipe()
        parent = os.getpid()
        pid = os.fork()
        child = _Child(seat.rank, pid, give_orders, {stream: ends[0] for stream, ends in pipes.items()})
        outlets = {stream: ends[1] for stream, ends in pipes.items()}
        if pid == 0:
            try:
                os.setpgid(0, 0)
                end_with_parent(parent)
                self.become_rank(child, seat, job, outlets, orders)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Also here, so that the group exists whichever process runs first.
        for fd in (orders, *outlets.values()):
            os.close(fd)
        return child

    def become_rank(self, own: _Child, seat: Seat, job: Start, outlets: dict[Stream, int], orders: int) -> NoReturn:
        self.control.close()
        for child in (own, *self.children):
            for fd in (child.orders, *child.pipes.values()):
                os.close(fd)
        os.dup2(outlets["stdout"], 1)
        os.dup2(outlets["stderr"], 2)
        descriptors = (outlets["messages"], outlets["stacks"], orders)
        if self.warm and not job.spawn:
            member.run(seat, job.seed, job.task, *descriptors)
        for fd in descriptors:
            os.set_inheritable(fd, True)
        arguments = Path(seat.folder, f"start-{seat.rank}")
        arguments.parent.mkdir(parents=True, exist_ok=True)
        arguments.write_bytes(pickle.dumps((sys.path, (seat, job.seed, job.task, *descriptors))))
        os.execv(sys.executable, [sys.executable, "-P", "-m", member.__name__, str(arguments)])

    def obey(self, order: Order) -> None:
        for child in self.children:
            with contextlib.suppress(OSError):
                if order == "kill":
                    os.killpg(child.pid, signal.SIGKILL)
                    os.kill(child.pid, signal.SIGKILL)
                elif order == "inspect":
                    os.kill(child.pid, member.INSPECT_SIGNAL)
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
                self.remove_files(abandoned=False)
            for stream in list(child.pipes):
                self.relay(child, stream)  # One read empties a pipe.
                if stream in child.pipes:
                    self.close_pipe(child, stream)
            os.close(child.orders)
            self.control.send(exited)

    def remove_files(self, abandoned: bool) -> None:
        if self.job:
            seat = self.job.seats[0]
            shutil.rmtree(seat.folder if abandoned and self.job.disposable else seat.scratch, ignore_errors=True)


def serve(control: Connection, warm: bool, lifeline: str | None) -> NoReturn:
    """Be the parent until the controller goes away."""
    parent = _Parent(control, warm, lifeline)
    try:
        # In a session of its own, the parent outlives a signal to the controller's group, and cleans up after it.
        with contextlib.suppress(PermissionError):
            os.setsid()
        adopt_orphans()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # A rank that is inspected before it has installed its handler must not die of it.
        signal.signal(member.INSPECT_SIGNAL, signal.SIG_IGN)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        parent.serve()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        parent.obey("kill")
        end_descendants()
        parent.remove_files(abandoned=True)
        os._exit(0)


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    sys.path[:], lifeline_path = connection.recv()
    serve(connection, warm=False, lifeline=lifeline_path)
