"""Runs in a rank: be one of the processes that torch's test class would have spawned."""

import multiprocessing
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.plugin.adopt import without_gpus
from rankwise.ranks.member import Member


@dataclass(frozen=True)
class Launch:
    """What torch gave one of its processes to do."""

    target: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """A process's exit code, or what a continuous class's worker says of one test."""

    value: Any


def inbox_of(folder: str, rank: int) -> Path:
    return Path(folder, f"inbox-{rank}")


@dataclass(frozen=True)
class RunProcess:
    # For each rank, its pickled `Launch`, without the pipe or the two queues that end its arguments.
    launches: tuple[bytes, ...]
    is_continuous: bool
    directory: str
    without_gpus: bool

    def __call__(self, member: Member) -> None:
        os.chdir(self.directory)
        multiprocessing.set_start_method("spawn", force=True)
        if self.without_gpus:
            without_gpus.install()
        launch: Launch = pickle.loads(self.launches[member.seat.rank])  # This imports the test's module.
        member.start_without_group()
        inbox = _Inbox(member) if self.is_continuous else None
        channels = (inbox, _Outbox(member)) if inbox else (_Pipe(member),)
        code = 0
        try:
            launch.target(*launch.args, *channels, **launch.kwargs)
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except (AssertionError, ValueError):
            # After its last test, a worker destroys its group, though one that skipped them all has none.
            if not (inbox and inbox.has_ended) or sys.modules["torch.distributed"].is_initialized():
                raise
        if not self.is_continuous:
            member.note(Answer(code))


def _fail(member: Member, error: BaseException) -> None:
    member.fail("".join(traceback.format_exception_only(error)).strip(), "".join(traceback.format_exception(error)))


class _Pipe:
    """torch listens on it in a thread, and sends a traceback through it while it handles the test's exception."""

    closed = False

    def __init__(self, member: Member) -> None:
        self.member, self._silent = member, os.pipe()

    def fileno(self) -> int:
        return self._silent[0]

    def send(self, text: str) -> None:
        _fail(self.member, sys.exception() or RuntimeError(text))

    def close(self) -> None:
        pass


class _Inbox:
    def __init__(self, member: Member) -> None:
        self.lines = inbox_of(member.seat.folder, member.seat.rank).open(encoding="utf-8")
        self.has_ended = False

    def get(self) -> str | None:
        test = self.lines.readline().rstrip("\n")
        self.has_ended = not test
        return test or None


class _Outbox:
    def __init__(self, member: Member) -> None:
        self.member = member

    def put(self, value: Any) -> None:
        if isinstance(value, RuntimeError):
            _fail(self.member, value.__cause__ or value)
        else:
            sys.stdout.flush()
            self.member.note(Answer(value))
