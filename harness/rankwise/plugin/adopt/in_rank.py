"""Runs in a rank: be one of the processes that torch's test class would have spawned."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pytest

from rankwise.internals.startup import hide_structured_trace
from rankwise.plugin import private
from rankwise.ranks.member import Member
from rankwise.ranks.network import local_settings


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
    # Set before the fork.
    config: ClassVar[pytest.Config]

    # For each rank, without the pipe or the two queues that end its arguments.
    launches: tuple[Launch, ...]
    is_continuous: bool
    environment: dict[str, str]
    directory: str

    def __call__(self, member: Member) -> None:
        private.stop_capturing(self.config)
        recorded = os.environ["TORCH_FR_BUFFER_SIZE"]
        os.environ.clear()
        os.environ.update({"TORCH_FR_BUFFER_SIZE": recorded} | self.environment)
        os.environ.update(local_settings(member.seat, os.environ))
        os.chdir(self.directory)
        multiprocessing.set_start_method("spawn", force=True)
        member.start_without_group()
        hide_structured_trace()
        launch = self.launches[member.seat.rank]
        channels = (_Inbox(member), _Outbox(member)) if self.is_continuous else (_Pipe(member),)
        try:
            launch.target(*launch.args, *channels, **launch.kwargs)
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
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

    def get(self) -> str | None:
        return self.lines.readline().rstrip("\n") or None


class _Outbox:
    def __init__(self, member: Member) -> None:
        self.member = member

    def put(self, value: Any) -> None:
        if isinstance(value, RuntimeError):
            _fail(self.member, value.__cause__ or value)
        else:
            sys.stdout.flush()
            self.member.note(Answer(value))
