"""Runs in the pytest process or an xdist worker: choose the classes to adopt, and report on their ranks."""

import contextlib
import os
import pickle
import sys
import unittest
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.adopt import without_gpus
from rankwise.plugin.adopt.in_rank import ProcessCall, RunProcess
from rankwise.plugin.adopt.own_processes import noting_starts
from rankwise.plugin.controller import STARTUP, Controller, live_output, rank_facts, rerun_command
from rankwise.plugin.imports import import_state_of
from rankwise.plugin.marker import TORCHS_HARNESS, torchs_base
from rankwise.plugin.needs import parts_to_warm
from rankwise.ranks.job_result import JobResult, RankLog
from rankwise.ranks.pool import MAX_TIMEOUT
from rankwise.ranks.supervisor import Supervisor
from rankwise.ranks.variables import changes_between
from rankwise.records.mesh import MAX_RANKS

# On a test's reports: empty if it was adopted, or else why not.
_WHY_NOT = "rankwise_not_adopted"
# On the report of a test that ran only because `without_gpus` let it.
_ON_THE_CPU = "rankwise_on_the_cpu"
# A class with its own version of one of these handles its processes itself.
_MANAGING = (
    *("_start_processes", "_join_processes", "_check_return_codes", "join_or_run"),
    *("_worker_run_main_wait", "_ensure_processes_spawned"),
)


class Adopter:
    def __init__(self, config: pytest.Config, controller: Controller) -> None:
        self.config, self.controller = config, controller
        self.without_gpus = without_gpus.is_asked_for(config.option)
        self.item: pytest.Item | None = None
        # Of the current test.
        self.why_not: str | None = None
        self.facts: dict[str, Any] = {}
        self.starts_processes = False
        self.seed = 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        from rankwise.plugin.adopt import continuous, per_test

        with contextlib.ExitStack() as patches:
            patches.enter_context(noting_starts(self._note_own_processes))
            if harness := sys.modules.get(TORCHS_HARNESS):
                patches.enter_context(per_test.adopting(harness.MultiProcessTestCase, self))
                patches.enter_context(continuous.adopting(harness.MultiProcContinuousTest, self))
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """torch's classes take GPUs by rank, and some take several for each."""
        picks_gpus = torchs_base(item) and not item.get_closest_marker("ranks")
        with self.controller.pool.all_gpus() if picks_gpus else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item, self.why_not, self.facts = item, None, {}
        self.starts_processes = False
        if torchs_base(item) == "MultiThreadedTestCase":
            self.why_not = "its ranks are threads"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self.without_gpus and report.when == "call" and without_gpus.asks_for_gpus(item):
            vars(report)[_ON_THE_CPU] = not report.skipped or hasattr(report, "wasxfail")
        if item is not self.item or not (torchs_base(item) or self.starts_processes):
            return report
        vars(report).update(self.facts)
        if report.when == "call" and self.why_not is not None:
            vars(report)[_WHY_NOT] = self.why_not
        elif report.when == "call" and not report.skipped:
            vars(report)[_WHY_NOT] = f"it starts {'its own' if self.starts_processes else 'no'} processes"
        return report

    def _note_own_processes(self) -> None:
        self.starts_processes = True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        reports = [report for reports in terminalreporter.stats.values() for report in reports]
        whole = {r.nodeid: getattr(r, _WHY_NOT) for r in reports if hasattr(r, _WHY_NOT)}
        reasons = Counter(whole.values())
        terminalreporter.write_line(f"rankwise: adopted: {reasons.pop('', 0)}; ran torch's way: {reasons.total()}")
        for reason, count in reasons.items():
            classes = dict.fromkeys(
                test.split("::")[1].partition("[")[0] for test, why in whole.items() if why == reason
            )
            terminalreporter.write_line(f"  {count} in {', '.join(classes)}: {reason}")
        if self.without_gpus:
            count = len({report.nodeid for report in reports if getattr(report, _ON_THE_CPU, False)})
            terminalreporter.write_line(
                f"rankwise: {count} tests ask for GPUs, and ran on the CPU (--ranks-backend gloo)"
            )

    def unsupported_reason(self, cls: type, size: int) -> str:
        """Why the current test must run torch's way, if it must."""
        if size < 1 and self.without_gpus:
            raise unittest.SkipTest(
                "it has one rank for each CUDA device, and so none"
            )  # torch would call that a pass.
        if not 0 < size <= MAX_RANKS:
            return f"it asks for {size} ranks"
        for base in (base for base in cls.__mro__ if base.__module__ != TORCHS_HARNESS):
            if own := [name for name in _MANAGING if name in vars(base)]:
                return f"it has its own {own[0]}"
        return ""

    def timeout_of(self, test_id: str) -> float:
        seconds: float = self.config.getoption("ranks_timeout") or sys.modules[TORCHS_HARNESS].get_timeout(test_id)
        return min(seconds, MAX_TIMEOUT)

    @contextlib.contextmanager
    def ranks(
        self, calls: Sequence[ProcessCall], is_continuous: bool, environment: dict[str, str], timeout: float
    ) -> Iterator[Supervisor]:
        """They get `environment` and this process's path, as a spawned process would."""
        assert self.item
        task = RunProcess(tuple(map(pickle.dumps, calls)), is_continuous, os.getcwd(), self.without_gpus)
        variables = changes_between(self.config.stash[STARTUP].environment, environment)
        imports = replace(import_state_of(self.item, with_conftests=False), variables=variables, path=tuple(sys.path))
        folder, live = private.new_folder(self.config, "ranks"), live_output(self.config)
        warm = ("dtensor", *parts_to_warm(self.item)) if "torch.distributed.tensor" in sys.modules else ()
        self.seed = self.controller.new_seed()
        options = {"seed": self.seed, "spawn": self.config.getoption("ranks_spawn"), "imports": imports}
        pool = self.controller.pool
        try:
            with pool.job(task, len(calls), folder, timeout, warm, live, adopted=True, **options) as supervisor:
                yield supervisor
        finally:
            if live:
                live.flush()

    def attach_output(self, logs: Sequence[RankLog], job_result: JobResult | None) -> RuntimeError | None:
        """Attach the ranks' output to the current test. torch's harness raises RuntimeError for any failure."""
        assert self.item
        for log in logs:
            for stream, data in (("stdout", log.stdout), ("stderr", log.stderr)):
                if self.config.getoption("capture") != "no":
                    self.item.add_report_section("call", f"{stream} rank {log.rank}", data.decode(errors="replace"))
                data.clear()
        cause = next(iter(job_result.failures), None) if job_result else None
        rerun = rerun_command(self.item, self.seed)
        self.why_not, self.facts = "", rank_facts(logs, rerun, cause.rank if cause else None)
        if not (job_result and cause):
            return None
        context = "\n".join([*job_result.secondary_failures(cause), f"rerun: {rerun}"])
        return RuntimeError("\n\n".join(filter(None, [cause.headline, cause.detail, context])))
