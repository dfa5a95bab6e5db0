"""Runs in a rank: be one of the processes that torch's test class would have spawned."""

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.plugin.adopt import without_gpus
from rankwise.ranks.rank_context import RankContext


@dataclass(frozen=True)
class ProcessCall:
    """The function that torch gave one of its processes, and its arguments."""

    target: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class ProcessResult:
    """A process's exit code, or what a continuous class's worker says of one test."""

    value: Any


def inbox_of(folder: str, rank: int) -> Path:
    """The named pipe from which a continuous class's rank reads the names of its tests."""
    return Path(folder, f"inbox-{rank}")


@dataclass(frozen=True)
class RunProcess:
    """The task of an adopted test's ranks: each makes one `ProcessCall`."""

    # For each rank, its pickled `ProcessCall`, without the pipe or the two queues that end its arguments.
    calls: tuple[bytes, ...]
    is_continuous: bool
    directory: str
    # How many devices torch's helpers are told of, where the GPUs are hidden.
    pretended_devices: int | None
    # The name of the test's method.
    test: str

    def __call__(self, context: RankContext) -> None:
        os.chdir(self.directory)
        multiprocessing.set_start_method("spawn", force=True)
        if self.pretended_devices:
            without_gpus.install()
        call: ProcessCall = pickle.loads(self.calls[context.config.rank])  # This imports the test's module.
        without_gpus.pretend(self.pretended_devices or without_gpus.DEVICES)
        context.start_without_group()
        inbox = _Inbox(context) if self.is_continuous else None
        channels = (inbox, _Outbox(context)) if inbox else (_Pipe(context),)
        code = 0
        if not inbox:
            context.prompts.stop_in_test(self.test)
        try:
            call.target(*call.args, *channels, **call.kwargs)
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except (AssertionError, ValueError):
            # After its last test, a worker destroys its group, though one that skipped them all has none.
            if not (inbox and inbox.has_ended) or sys.modules["torch.distributed"].is_initialized():
                raise
        if not self.is_continuous:
            context.send(ProcessResult(code))


def _fail(context: RankContext, error: BaseException) -> None:
    detail, at = "".join(traceback.format_exception(error)), time.time()
    context.prompts.post_mortem(error, detail)
    context.fail("".join(traceback.format_exception_only(error)).strip(), detail, at)


class _Pipe:
    """A fake of the pipe to a process. torch listens on it in a thread, and sends it the traceback of a failed test."""

    closed = False

    def __init__(self, context: RankContext) -> None:
        self.context = context
        self._silent = os.pipe()

    def fileno(self) -> int:
        return self._silent[0]

    def send(self, text: str) -> None:
        _fail(self.context, sys.exception() or RuntimeError(text))

    def close(self) -> None:
        pass


class _Inbox:
    """A fake of a continuous class's task queue."""

    def __init__(self, context: RankContext) -> None:
        self.lines = inbox_of(context.config.folder, context.config.rank).open(encoding="utf-8")
        self.has_ended = False
        self.context = context

    def get(self) -> str | None:
        test = self.lines.readline().rstrip("\n")
        self.has_ended = not test
        self.context.prompts.stop_in_test(test.rpartition(".")[2])
        return test or None


class _Outbox:
    """A fake of a continuous class's completion queue."""

    def __init__(self, context: RankContext) -> None:
        self.context = context

    def put(self, value: Any) -> None:
        if isinstance(value, RuntimeError):
            _fail(self.context, value.__cause__ or value)
        else:
            sys.stdout.flush()
            self.context.send(ProcessResult(value))
