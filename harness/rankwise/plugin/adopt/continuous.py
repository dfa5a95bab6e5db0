"""Adopt MultiProcContinuousTest and the classes on it, whose processes live for all of a class's tests."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rankwise.plugin.adopt import fakes
from rankwise.plugin.adopt.in_rank import ProcessResult, inbox_of
from rankwise.plugin.adopt.jobs import AdoptedJobs
from rankwise.ranks.job_result import JobResult


@contextlib.contextmanager
def adopting(base: Any, jobs: AdoptedJobs) -> Iterator[None]:
    """Patch the class `base`, so that its subclasses get ranks in place of their processes and queues."""
    torch_spawn = base._spawn_processes.__func__
    torch_set_up = base.setUp
    unsupported_reasons: dict[type, str | None] = {}

    def spawn(cls: Any, size: int) -> None:
        unsupported_reasons[cls] = jobs.unsupported_reason(cls, int(size))
        if unsupported_reasons[cls]:
            torch_spawn(cls, size)
            return
        with mock.patch.multiple("torch.multiprocessing", Process=fakes.FakeProcess, Queue=fakes.Queue):
            torch_spawn(cls, size)
        job = _ClassJob(jobs, cls.processes)
        cls.task_queues[0].put = job.put_test
        for rank, queue in enumerate(cls.completion_queues):
            queue.get = functools.partial(job.get_result, rank)

    def set_up(test: Any) -> None:
        torch_set_up(test)
        jobs.test.why_not = unsupported_reasons.get(type(test))

    with mock.patch.multiple(base, _spawn_processes=classmethod(spawn), setUp=set_up):
        yield


class _ClassJob:
    """The one job that runs all of a class's tests. Each rank reads their names from a pipe of its own."""

    def __init__(self, jobs: AdoptedJobs, processes: list[fakes.FakeProcess]) -> None:
        self.jobs = jobs
        self.processes = processes
        self.stack = contextlib.ExitStack()
        calls = [process.without_channels(2) for process in processes]
        self.supervisor = self.stack.enter_context(jobs.job(calls, True, dict(os.environ), jobs.timeout_of("")))
        self.logs = list(self.supervisor.logs.values())
        self.inboxes = []
        for log in self.logs:
            path = inbox_of(log.config.folder, log.rank)
            os.mkfifo(path)
            self.inboxes.append(self.stack.enter_context(open(path, "r+b", buffering=0)))  # noqa: SIM115
        self.supervisor.start()
        self.job_result: JobResult | None = None
        self.test: str | None = None
        self.test_results: list[Any] = []

    def put_test(self, test: str | None) -> None:
        """The task queue's `put`: name the next test. None ends the class."""
        __tracebackhide__ = True
        self.test = test
        self.test_results = []
        if test is not None:
            return
        # How the ranks really ended is raised below. torch only asks whether they have.
        for process in self.processes:
            process.exitcode = 0
        if self.job_result is None:
            self._send("")
            self.job_result = self.supervisor.finish()
            self.stack.close()
            if error := self.jobs.attach_result(self.job_result):
                raise error

    def get_result(self, rank: int, *_: Any, **__: Any) -> Any:
        """A completion queue's `get`: one rank's result of the test. The first call runs it."""
        if not self.test_results:
            self.test_results = self._run_test()
        return self.test_results[rank]

    def _send(self, line: str) -> None:
        for inbox in self.inboxes:
            inbox.write(f"{line}\n".encode())

    def _run_test(self) -> list[Any]:
        assert self.test
        for log in self.logs:
            log.messages.clear()
        self._send(self.test)
        timeout = self.jobs.timeout_of(self.test)
        self.job_result = self.supervisor.run_until(timeout, lambda: all(log.messages for log in self.logs))
        if self.job_result:
            self.stack.close()
            error = self.jobs.attach_result(self.job_result) or RuntimeError("the ranks have left")
            return [error] * len(self.logs)
        self.jobs.attach_output(self.logs)
        messages = [message for log in self.logs for message in log.messages]
        return [message.value for message in messages if isinstance(message, ProcessResult)]
