"""MultiProcContinuousTest and the classes on it, whose processes live for all of a class's tests."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rankwise.plugin.adopt import stand_ins
from rankwise.plugin.adopt.adopter import Adopter
from rankwise.plugin.adopt.in_rank import ProcessResult, inbox_of
from rankwise.ranks.job_result import JobResult


@contextlib.contextmanager
def adopting(base: Any, adopter: Adopter) -> Iterator[None]:
    spawn, set_up = base._spawn_processes.__func__, base.setUp
    unsupported_reasons: dict[type, str] = {}

    def start(cls: Any, size: int) -> None:
        unsupported_reasons[cls] = adopter.unsupported_reason(cls, int(size))
        if unsupported_reasons[cls]:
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
        adopter.why_not = unsupported_reasons.get(type(test)) or None

    with mock.patch.multiple(base, _spawn_processes=classmethod(start), setUp=noting):
        yield


class _Ranks:
    def __init__(self, adopter: Adopter, processes: list[stand_ins.Process]) -> None:
        self.adopter, self.processes, self.stack = adopter, processes, contextlib.ExitStack()
        calls = [process.without_channels(2) for process in processes]
        self.supervisor = self.stack.enter_context(adopter.ranks(calls, True, dict(os.environ), adopter.timeout_of("")))
        self.logs = list(self.supervisor.logs.values())
        self.inboxes = []
        for log in self.logs:
            os.mkfifo(path := inbox_of(log.config.folder, log.rank))
            self.inboxes.append(self.stack.enter_context(open(path, "r+b", buffering=0)))  # noqa: SIM115
        self.supervisor.start()
        self.job_result: JobResult | None = None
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
        if self.job_result is None:
            self._send("")
            self.job_result = self.supervisor.finish()
            self.stack.close()
            if error := self.adopter.attach_output(self.logs, self.job_result):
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
            log.messages.clear()
        self._send(self.test)
        timeout = self.adopter.timeout_of(self.test)
        self.job_result = self.supervisor.run_until(timeout, lambda: all(log.messages for log in self.logs))
        if self.job_result:
            self.stack.close()
        if error := self.adopter.attach_output(self.logs, self.job_result) or (
            self.job_result and RuntimeError("the ranks have left")
        ):
            return [error] * len(self.logs)
        return [note.value for log in self.logs for note in log.messages if isinstance(note, ProcessResult)]
