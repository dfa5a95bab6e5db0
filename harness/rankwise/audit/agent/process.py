"""One of the script's processes, as the launcher sees it: its progress, its trouble and its end."""

import atexit
import builtins
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn

from rankwise.audit.runs import Run
from rankwise.audit.trace.messages import INSPECT, Broken, Raised, Refusal, Stuck, TrainingProgress, tell
from rankwise.records.comm_log import CommLog, CommState
from rankwise.records.errors import UsageError

_REPORT_SECONDS = 0.2
_BUSY_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "rankwise/audit/trace/store.py")


def rank_and_world_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))), int(os.environ.get("WORLD_SIZE", 1))


class Process:
    """Tells the launcher of this process once it trains. A fork that never does, such as a worker, stays silent."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.progress = TrainingProgress(0, 1)
        # Called when the script comes to its own end.
        self.at_end: Callable[[], None] = lambda: None
        self._reporting_pid: int | None = None
        self._telling = threading.Lock()
        self._told: TrainingProgress | None = None
        self._status = 0
        self._ticks = 0

    @property
    def is_reporting(self) -> bool:
        return self._reporting_pid == os.getpid()

    def update(self, **changes: Any) -> None:
        """Change the progress. From the first call on, a thread passes it to the launcher."""
        if not self.progress.steps:  # After `destroy_process_group`, a spawned rank would look like the only one.
            changes["rank"], changes["world_size"] = rank_and_world_size()
        had_started = self.progress.has_started
        self.progress = replace(self.progress, **changes)
        self.tick()
        if not self.is_reporting:
            self._reporting_pid = os.getpid()
            self._telling = threading.Lock()
            self._dump_stacks_on_trouble()
            self._tell_progress()
            threading.Thread(target=self._report, name="rankwise", daemon=True).start()
        elif self.progress.has_started and not had_started:
            self._tell_progress()  # A crash right after this is a fault of the training.

    def tick(self) -> None:
        """Note a sign of life. Any thread may."""
        self._ticks += 1
        self._status = 0  # The script has caught any `sys.exit` so far.

    def done(self) -> NoReturn:
        self.update(is_done=True)
        self._tell_progress()
        _wait_to_be_ended()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """What fails in here is not the script's fault, and must not reach it."""
        try:
            yield
        except (UsageError, OSError) as error:
            advice = "" if isinstance(error, UsageError) else "; set TMPDIR to a larger disk"
            self.refuse(f"{error}{advice}")
        except Exception as error:
            tell(self.run, Broken(repr(error), traceback.format_exc()))
            _wait_to_be_ended()

    def refuse(self, text: str) -> NoReturn:
        with contextlib.suppress(OSError):
            self.run.reserve.unlink()
        tell(self.run, Refusal(text))
        _wait_to_be_ended()

    def report_endings(self) -> None:
        """A pipe or a wrapper may hide the exit status, so the process says itself how it ends."""
        self._dump_stacks_on_trouble()
        show_error, exit_python, exit_at_once = sys.excepthook, sys.exit, os._exit

        def on_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self._status = 1
            tell(self.run, _raised(error))
            show_error(kind, error, trace)

        def on_exit(status: Any = None) -> NoReturn:
            self._status = status if isinstance(status, int) else int(status is not None)
            exit_python(status)

        def on_exit_at_once(status: int) -> NoReturn:
            self._status = status
            try:
                self._end()
            finally:
                exit_at_once(status)

        sys.excepthook = on_error
        sys.exit = on_exit
        vars(builtins).update(exit=on_exit, quit=on_exit)
        os._exit = on_exit_at_once
        atexit.register(self._end)

    def _end(self) -> None:
        if self.is_reporting and self.progress.status is None:
            status = self._status
            self.at_end()
            self.progress = replace(self.progress, status=status)
            self._tell_progress()

    def _dump_stacks_on_trouble(self) -> None:
        stacks = os.open(self.run.own_folder() / "stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR2, stacks)

    def _report(self) -> None:
        with contextlib.suppress(OSError):  # The main thread reports a full disk.
            while self.progress.status is None:
                time.sleep(_REPORT_SECONDS)
                self._tell_progress()
                if (self.run.folder / INSPECT).exists():
                    tell(self.run, Stuck(_comm_state()))

    def _tell_progress(self) -> None:
        with self._telling:
            progress = replace(self.progress, ticks=self._ticks, is_busy=_is_busy())
            if progress != self._told:
                tell(self.run, progress)
                self._told = progress


def _wait_to_be_ended() -> NoReturn:
    """The launcher ends all processes at once. One that left by itself would fail its peers, and orphan its workers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # The script has closed it.
            stream.flush()
    while True:
        time.sleep(60)


def _is_busy() -> bool:
    """Whether some thread compiles, or writes the audit's records."""
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return any(frame.f_code.co_filename.endswith(_BUSY_FILES) for stack in stacks for frame, _ in stack)


def _raised(error: BaseException) -> Raised:
    summary = "".join(traceback.format_exception_only(error)).strip()
    child_rank = getattr(error, "error_index", None)
    if child_rank is not None:
        summary = summary.rpartition("\n")[2]
    detail = "".join(traceback.format_exception(error))
    return Raised(summary, detail, time.time(), child_rank, getattr(error, "exit_code", None))


def _comm_state() -> CommState:
    import torch.distributed as dist

    from rankwise.internals.flight_recorder import read_comm_state

    backend = "nccl" if dist.is_initialized() and "nccl" in str(dist.get_backend_config()) else "gloo"
    main = sys._current_frames()[threading.main_thread().ident or 0]
    return CommState(*read_comm_state(backend), CommLog(), (main.f_code.co_filename, main.f_lineno))
