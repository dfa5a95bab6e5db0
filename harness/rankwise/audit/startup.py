"""Runs at the start of every Python process of an audited command. It does nothing until that imports torch."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NoReturn

from rankwise.audit.settings import Settings
from rankwise.internals.generators import seed_rank
from rankwise.internals.imports import after_import
from rankwise.records.errors import UsageError

# What the interpreter and the compiler write by themselves.
_NOT_SAVED = ("/__pycache__/", "torchinductor", "/.triton/", "/proc/", "/sys/", "/dev/")


def start() -> None:
    settings = Settings.of_this_process()
    after_import("torch", functools.partial(_on_torch, settings))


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
        if settings.saved_between:
            _refuse_to_resume(settings, *settings.saved_between)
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


def _refuse_to_resume(settings: Settings, earliest: float, latest: float) -> None:
    def check(path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            return
        name = os.path.abspath(os.fsdecode(path))
        if name.startswith(os.path.dirname(settings.folder)) or any(part in name for part in _NOT_SAVED):
            return
        if os.path.isfile(name) and earliest <= os.path.getmtime(name) <= latest:
            settings.tell(
                "refusal",
                text=f"a rerun would resume from {name}, which the script saved in an earlier run of this audit;"
                " switch saving or resuming off, or audit fewer --steps than it takes to save",
            )
            wait_for_the_end()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            check(arguments[0])

    def check_safetensors(module: Any) -> None:
        """It opens its files in native code, where Python raises no event."""
        opener = module.safe_open

        def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
            check(filename)
            return opener(filename, *args, **kwargs)

        module.safe_open = safe_open

    sys.addaudithook(on_event)
    after_import("safetensors", check_safetensors)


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
