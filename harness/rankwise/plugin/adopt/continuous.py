"""MultiProcContinuousTest and the classes on it, whose processes live for all of a class's tests."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rankwise.plugin.adopt import stand_ins
from rankwise.plugin.adopt.adopter import Adopter
from rankwise.plugin.adopt.in_rank import Answer, inbox_of
from rankwise.ranks.ending import Ending


@contextlib.contextmanager
def adopting(base: Any, adopter: Adopter) -> Iterator[None]:
    spawn, set_up = base._spawn_processes.__func__, base.setUp
    obstacles: dict[type, str] = {}

    def start(cls: Any, size: int) -> None:
        obstacles[cls] = adopter.obstacle(cls, int(size))
        if obstacles[cls]:
            spawn(cls, size)
            return
        with mock.patch.multiple("torch.multiprocessing", Process=stand_ins.Process, Queue=stand_ins.Queue):
            spawn(cls, size)
        ranks = _Ranks(adopter, cls.processes)
        cls.task_queues[0].put = ranks.order
        for rank, queue in enumerate(cls.completion_queues):
            queue.get = functools.partial(ranks.answer, rank)

    def noting(test: Any) -> None:
        set_up(test)
        adopter.why_not = obstacles.get(type(test)) or None

    with mock.patch.multiple(base, _spawn_processes=classmethod(start), setUp=noting):
        yield


class _Ranks:
    def __init__(self, adopter: Adopter, processes: list[stand_ins.Process]) -> None:
        self.adopter, self.processes, self.stack = adopter, processes, contextlib.ExitStack()
        launches = [process.without_channels(2) for process in processes]
        self.supervisor = self.stack.enter_context(
            adopter.ranks(launches, True, dict(os.environ), adopter.timeout_of(""))
        )
        self.logs = list(self.supervisor.logs.values())
        self.inboxes = []
        for log in self.logs:
            os.mkfifo(path := inbox_of(log.seat.folder, log.rank))
            self.inboxes.append(self.stack.enter_context(open(path, "r+b", buffering=0)))  # noqa: SIM115
        self.supervisor.start()
        self.ending: Ending | None = None
        self.test: str | None = None
        self.answers: list[Any] = []

    def order(self, test: str | None) -> None:
        """None ends the class."""
        __tracebackhide__ = True
        self.test, self.answers = test, []
        if test is not None:
            return
        # How the ranks really ended is raised below. torch only asks whether they have.
        for process in self.processes:
            process.exitcode = 0
        if self.ending is None:
            self._send("")
            self.ending = self.supervisor.conclude()
            self.stack.close()
            if error := self.adopter.hear(self.logs, self.ending):
                raise error

    def answer(self, rank: int, *_: Any, **__: Any) -> Any:
        self.answers = self.answers or self._run()
        return self.answers[rank]

    def _send(self, line: str) -> None:
        for inbox in self.inboxes:
            inbox.write(f"{line}\n".encode())

    def _run(self) -> list[Any]:
        assert self.test
        for log in self.logs:
            log.notes.clear()
        self._send(self.test)
        timeout = self.adopter.timeout_of(self.test)
        self.ending = self.supervisor.run_until(timeout, lambda: all(log.notes for log in self.logs))
        if self.ending:
            self.stack.close()
        if error := self.adopter.hear(self.logs, self.ending) or (self.ending and RuntimeError("the ranks have left")):
            return [error] * len(self.logs)
        return [note.value for log in self.logs for note in log.notes if isinstance(note, Answer)]
