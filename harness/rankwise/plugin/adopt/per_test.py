"""Adopt MultiProcessTestCase and the classes on it, whose `setUp` starts processes for one test."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rankwise.plugin.adopt.fakes import FakeProcess
from rankwise.plugin.adopt.in_rank import ProcessResult
from rankwise.plugin.adopt.jobs import AdoptedJobs
from rankwise.ranks.job_result import JobResult, RankLog


@contextlib.contextmanager
def adopting(base: Any, jobs: AdoptedJobs) -> Iterator[None]:
    """Patch the class `base`, so that a test's ranks start and run when it would join its processes."""
    torch_start = base._start_processes
    torch_join = base._join_processes
    # The process class that the current test asked for, and its environment at that time.
    asked: list[tuple[Any, dict[str, str]]] = []

    def start_later(test: Any, process_class: Any) -> None:
        asked[:] = [(process_class, dict(os.environ))]
        jobs.test.why_not = jobs.unsupported_reason(type(test), int(test.world_size))
        if process_class is multiprocessing.get_context("fork").Process:
            jobs.test.why_not = "it forks its processes"
        torch_start(test, process_class if jobs.test.why_not else FakeProcess)

    def join(test: Any, function: Any) -> None:
        __tracebackhide__ = True
        if not any(isinstance(process, FakeProcess) for process in test.processes):
            return torch_join(test, function)  # type: ignore[no-any-return]
        process_class, environment = asked.pop()
        if function in test.skip_return_code_checks or function in test.special_return_code_checks:
            jobs.test.why_not = "it expects a rank to die"
            with mock.patch.dict(os.environ, environment, clear=True):
                torch_start(test, process_class)
            return torch_join(test, function)  # type: ignore[no-any-return]
        calls = [process.without_channels(1) for process in test.processes]
        with jobs.job(calls, False, environment, jobs.timeout_of(test.id())) as supervisor:
            job_result = supervisor.run()
        for pipe in test.pid_to_pipe.values():
            pipe.close()
        if error := jobs.attach_result(job_result) or _early_exit(job_result, base):
            raise error
        for process, log in zip(test.processes, job_result.logs, strict=True):
            process.exitcode = _exit_code(log)
        test._check_return_codes(function, 0)

    with mock.patch.multiple(base, _start_processes=start_later, _join_processes=join):
        yield


def _exit_code(log: RankLog) -> int:
    code: int = next(message.value for message in log.messages if isinstance(message, ProcessResult))
    return code


def _early_exit(job_result: JobResult, base: Any) -> RuntimeError | None:
    """The error for a rank whose exit code is neither 0 nor a skip's. torch looks only at the first rank's."""
    expected_codes = {0, *(skip.exit_code for skip in sys.modules[base.__module__].TEST_SKIPS.values())}
    for log in job_result.logs:
        code = _exit_code(log)
        if code not in expected_codes:
            return RuntimeError(f"rank {log.rank} exited with status {code}")
    return None
