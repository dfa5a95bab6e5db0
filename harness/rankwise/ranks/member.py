"""Runs in a rank: join the process group, run the task, report, and leave."""

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import os
import pickle
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rankwise.internals.caches import compile_on_one_thread, use_graph_caches_in
from rankwise.internals.generators import seed_rank
from rankwise.ranks.network import interface_between_nodes, local_settings
from rankwise.ranks.protocol import (
    BACKEND_CONFIGS,
    Activity,
    Failure,
    Finished,
    Joined,
    Message,
    Note,
    Seat,
    TimeLimit,
    Withdrew,
    frame,
)
from rankwise.records.files import SCRATCH_VARIABLE
from rankwise.records.traffic import Traffic

if TYPE_CHECKING:
    import torch

INSPECT_SIGNAL = signal.SIGUSR2
# A finished rank keeps its connections open this long, for peers that are still reading from them.
LINGER_SECONDS = 1.0
RECORDED_COLLECTIVES = 20_000


class Member:
    """This process's side of a job. A task receives it, and calls `join` before it communicates."""

    def __init__(self, seat: Seat, seed: int, messages: int, orders: int) -> None:
        self.seat, self.seed = seat, seed
        self._messages = os.fdopen(messages, "wb")
        self._orders = orders
        self._sending = threading.Lock()
        self._released = threading.Event()
        self._joined = self._failed = False
        self._pid = os.getpid()

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.seat.device)

    @property
    def shared_folder(self) -> Path:
        folder = Path(self.seat.folder, "shared")
        folder.mkdir(exist_ok=True)
        return folder

    def join(self) -> None:
        import torch
        import torch.distributed as dist

        from rankwise.internals.startup import set_group_timeout

        seat = self.seat
        self._prepare()
        # The controller's timeout must fire first: it is the one that explains the hang.
        patience = timedelta(seconds=seat.timeout + 300)
        set_group_timeout(patience)
        store: dist.Store
        if seat.store is None:
            store = dist.FileStore(str(Path(seat.folder, "store")), seat.world_size)
            store.set_timeout(patience)
        else:
            host, port, prefix = seat.store
            store = dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=patience))
        if not seat.one_machine and (interface := interface_between_nodes(seat, store)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if seat.gpu is not None:
            torch.cuda.set_device(seat.gpu)
        dist.init_process_group(
            BACKEND_CONFIGS[seat.backend],
            store=store,
            rank=seat.rank,
            world_size=seat.world_size,
            timeout=patience,
            device_id=self.device if seat.backend == "nccl" else None,
        )
        self._announce()

    def start_without_group(self) -> None:
        """In place of `join`, for a task that makes its own process group."""
        self._prepare()
        self._announce()

    def _prepare(self) -> None:
        import torch

        from rankwise.internals.flight_recorder import watch_groups

        # With more threads, a forked process hangs if its parent ever ran a parallel operator.
        torch.set_num_threads(1)
        compile_on_one_thread()
        use_graph_caches_in(self.seat.scratch / f"graphs-{self.seat.rank}")
        watch_groups()
        threading.Thread(target=self._obey, name="rankwise", daemon=True).start()

    def _announce(self) -> None:
        import torch

        self._joined = True
        self._send(Joined(os.path.dirname(torch.__file__)))

    def note(self, payload: Any) -> None:
        self._send(Note(payload))

    def fail(
        self, summary: str, detail: str = "", at: float | None = None, payload: Any = None, expected: bool = False
    ) -> None:
        """Report a failure. Unless it was expected, the job's other ranks then have a few seconds left."""
        self._failed = True
        self._send(Failure(summary, detail, at or time.time(), payload, expected))

    def limit_time(self, seconds: float | None) -> None:
        self._send(TimeLimit(seconds))

    def withdraw(self) -> None:
        self._send(Withdrew())

    def finish(self) -> NoReturn:
        if self.seat.gpu is not None and not self._failed:
            import torch

            # Kernels and collectives are asynchronous: one that faults or hangs must not pass.
            torch.cuda.synchronize()
        atexit._run_exitfuncs()
        _save_coverage()
        _flush_output()
        self._send(Finished(self._activity().traffic if self._joined else Traffic()))
        if not self._failed:
            self._released.wait(LINGER_SECONDS)
        # Exiting aborts NCCL's communicators; destroying them would wait for peers that may be gone.
        os._exit(0)

    def _send(self, message: Message) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A process that the task forked has run on into the harness; it must not report.
        with self._sending:
            self._messages.write(frame(message))
            self._messages.flush()

    def _activity(self) -> Activity:
        from rankwise.internals.flight_recorder import read_activity

        main = sys._current_frames()[threading.main_thread().ident or 0]
        return Activity(*read_activity(self.seat.backend), (main.f_code.co_filename, main.f_lineno))

    def _obey(self) -> None:
        while order := os.read(self._orders, 1):
            if order == b"r":
                self._released.set()
            else:
                self._send(self._activity())


Task = Callable[[Member], None]


def run(seat: Seat, seed: int, task: bytes, messages: int, stacks: int, orders: int) -> NoReturn:
    """Be one rank. Standard output and error are already this rank's own pipes."""
    # The exit handlers so far are the controller's; they would delete its files.
    atexit._clear()
    # At Python's default of 700 objects, collecting takes a tenth of a compile's time.
    gc.set_threshold(10_000)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    # faulthandler needs no GIL, so it also answers for a rank that is stuck in C++.
    faulthandler.enable(stacks)
    faulthandler.register(INSPECT_SIGNAL, stacks)
    Path(seat.folder).mkdir(parents=True, exist_ok=True)
    _describe_seat(seat)
    _reopen_inherited_files()
    seed_rank(seed, seat.rank)
    member = Member(seat, seed, messages, orders)
    try:
        _on_roomy_stack(pickle.loads(task), member)
        member.finish()
    except BaseException as error:
        member.fail("".join(traceback.format_exception_only(error)).strip(), traceback.format_exc())
        member.finish()


def _on_roomy_stack(task: Task, member: Member) -> None:
    task(member)


# CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever a call crosses a chunk's end. A compile does
# that thousands of times. A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest then holds all deeper frames.
_on_roomy_stack.__code__ = _on_roomy_stack.__code__.replace(co_stacksize=140_000)


def _describe_seat(seat: Seat) -> None:
    os.environ.update(
        RANK=str(seat.rank),
        WORLD_SIZE=str(seat.world_size),
        LOCAL_RANK=str(seat.local_rank if seat.gpu is None else seat.gpu),
        LOCAL_WORLD_SIZE=str(seat.local_world_size),
    )
    # Hangs are explained, and unmatched collectives found, from the flight recorder, so it cannot be switched off.
    asked = os.environ.get("TORCH_FR_BUFFER_SIZE", "")
    os.environ["TORCH_FR_BUFFER_SIZE"] = str(max(int(asked) if asked.isdecimal() else 0, RECORDED_COLLECTIVES))
    os.environ[SCRATCH_VARIABLE] = str(seat.scratch)
    os.environ.update(local_settings(seat, os.environ))


def _reopen_inherited_files() -> None:
    """Forks share each open file's position, so a rank would read on from where another one stopped."""
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(f"/dev/fd/{fd}", os.O_RDONLY)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)


def _save_coverage() -> None:
    if (coverage := sys.modules.get("coverage")) and (measurement := coverage.Coverage.current()):
        measurement.save()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


if __name__ == "__main__":
    from rankwise.ranks import member as importable

    path, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.path[:] = path
    importable.run(*arguments)
