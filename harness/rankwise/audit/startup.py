"""Runs at the start of every Python process of an audited command. It does nothing until that imports torch."""

import contextlib
import faulthandler
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from rankwise.audit.settings import KEEPER_PROBE, Settings, messages
from rankwise.internals.generators import seed_rank
from rankwise.internals.imports import after_import
from rankwise.records.errors import UsageError

# A script may run a few before it makes its optimizer, to warm up or to find a batch size.
_MAX_BACKWARDS_WITHOUT_OPTIMIZER = 50


def start() -> None:
    settings = Settings.of_this_process()
    _exit_unless_files_are_kept(settings)
    after_import("torch", functools.partial(_on_torch, settings))


def _exit_unless_files_are_kept(settings: Settings) -> None:
    """A service that starts a task can pass on the environment, but not the filter."""
    try:
        os.close(os.open(KEEPER_PROBE, os.O_WRONLY))
    except OSError:
        text = (
            "the command has another service start Python, where audit cannot keep your files safe;"
            " run audit where the tasks run, as inside a scheduler's allocation"
        )
        with contextlib.suppress(OSError):
            settings.tell("refusal", text=text)
        print(f"rankwise: {text}", file=sys.stderr, flush=True)
        os._exit(2)


def rank_and_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))), int(os.environ.get("WORLD_SIZE", 1))


def wait_for_the_end() -> NoReturn:
    """The launcher ends all processes at once. One that left by itself would fail its peers, and orphan its workers."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    while True:
        time.sleep(60)


@contextlib.contextmanager
def own_work(settings: Settings) -> Iterator[None]:
    """What fails in here is not the script's fault, and must not reach it."""
    try:
        yield
    except (UsageError, OSError) as error:
        settings.tell("refusal", text=str(error))
        wait_for_the_end()
    except Exception as error:
        settings.tell("internal", summary=repr(error), detail=traceback.format_exc(), at=time.time())
        wait_for_the_end()


def _on_torch(settings: Settings, torch: Any) -> None:
    with own_work(settings):
        rank, size = rank_and_size()
        if size > int(os.environ.get("LOCAL_WORLD_SIZE", size)):
            raise UsageError("audit works on one node, and this launch spans several")
        settings.tell("process", rank=rank)
        # One seed for all ranks would hide a missing broadcast. Spawned ranks have no number yet, but have a name.
        name = multiprocessing.current_process().name
        seed_rank(0 if name == "MainProcess" else zlib.crc32(name.encode()), rank)
        _report_trouble(settings)
        _stop_if_no_optimizer_comes(settings)
        _on_first_optimizer(settings, torch)


def _report_trouble(settings: Settings) -> None:
    stacks = os.open(settings.own_folder() / "stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR2, stacks)
    show = sys.excepthook

    def tell(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        text = "".join(traceback.format_exception_only(error)).strip()
        # torch.multiprocessing raises for a child, and says which, and how it ended.
        child = {"rank": getattr(error, "error_index", None), "status": getattr(error, "exit_code", None)}
        text = text if child["rank"] is None else text.rpartition("\n")[2]
        settings.tell("error", text=text, detail="".join(traceback.format_exception(error)), at=time.time(), **child)
        show(kind, error, trace)

    def end_with_the_launcher() -> None:
        with contextlib.suppress(ProcessLookupError):
            while True:
                os.kill(settings.launcher, 0)
                time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    sys.excepthook = tell
    threading.Thread(target=end_with_the_launcher, name="rankwise", daemon=True).start()


def _stop_if_no_optimizer_comes(settings: Settings) -> None:
    from rankwise.internals.autograd import before_each_backward

    backwards = itertools.count(1)

    def count() -> None:
        if next(backwards) == _MAX_BACKWARDS_WITHOUT_OPTIMIZER and not messages(Path(settings.folder), "training"):
            settings.tell(
                "refusal",
                text=f"the script ran backward {_MAX_BACKWARDS_WITHOUT_OPTIMIZER} times and made no torch optimizer,"
                " so it was stopped; audit follows the steps of a torch.optim.Optimizer",
            )
            wait_for_the_end()

    before_each_backward(count)


def _on_first_optimizer(settings: Settings, torch: Any) -> None:
    """So a launcher or a data loader's worker never loads the recorder."""
    initialise = torch.optim.Optimizer.__init__

    @functools.cache
    def recorder() -> Any:
        from rankwise.audit.recorder import Recorder

        return Recorder(settings)

    @functools.wraps(initialise)
    def noting(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        with own_work(settings):
            recorder().see_optimizer(optimizer)

    torch.optim.Optimizer.__init__ = noting
