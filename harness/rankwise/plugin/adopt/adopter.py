"""Runs in the pytest process or an xdist worker: choose the classes to adopt, and report on their ranks."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.adopt.in_rank import Launch, RunProcess
from rankwise.plugin.adopt.variables import VARIABLES
from rankwise.plugin.controller import Controller, live_output, rank_facts, rerun_command
from rankwise.plugin.marker import TORCHS_HARNESS, torchs_base
from rankwise.plugin.needs import parts_to_warm
from rankwise.plugin.seeds import at_import
from rankwise.ranks.ending import Ending, RankLog
from rankwise.ranks.pool import MAX_TIMEOUT
from rankwise.ranks.supervisor import Supervisor
from rankwise.records.mesh import MAX_RANKS

# On a test's reports: empty if it was adopted, or else why not.
_WHY_NOT = "rankwise_not_adopted"
# A class with its own version of one of these handles its processes itself.
_MANAGING = (
    *("_start_processes", "_join_processes", "_check_return_codes", "join_or_run"),
    *("_worker_run_main_wait", "_ensure_processes_spawned"),
)


class Adopter:
    def __init__(self, config: pytest.Config, controller: Controller) -> None:
        self.config, self.controller = config, controller
        self.item: pytest.Item | None = None
        # Of the current test.
        self.why_not: str | None = None
        self.facts: dict[str, Any] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        from rankwise.plugin.adopt import continuous, per_test

        self.config.stash[VARIABLES].stop()
        RunProcess.config = self.config
        with contextlib.ExitStack() as patches:
            if harness := sys.modules.get(TORCHS_HARNESS):
                patches.enter_context(per_test.adopting(harness.MultiProcessTestCase, self))
                patches.enter_context(continuous.adopting(harness.MultiProcContinuousTest, self))
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item, self.why_not, self.facts = item, None, {}
        if torchs_base(item) == "MultiThreadedTestCase":
            self.why_not = "its ranks are threads"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item is self.item and torchs_base(item):
            if self.facts:
                vars(report)["rankwise"] = self.facts
            if report.when == "call" and (self.why_not is not None or not report.skipped):
                vars(report)[_WHY_NOT] = (
                    "it starts its own processes, or none" if self.why_not is None else self.why_not
                )
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        reports = [report for reports in terminalreporter.stats.values() for report in reports]
        whole = {r.nodeid: getattr(r, _WHY_NOT) for r in reports if hasattr(r, _WHY_NOT)}
        reasons = Counter(whole.values())
        terminalreporter.write_line(f"rankwise: adopted: {reasons.pop('', 0)}; ran torch's way: {reasons.total()}")
        for reason, count in reasons.items():
            classes = dict.fromkeys(test.split("::")[1] for test, why in whole.items() if why == reason)
            terminalreporter.write_line(f"  {count} in {', '.join(classes)}: {reason}")

    def obstacle(self, cls: type, size: int, environment: Mapping[str, str]) -> str:
        """Why the current test must run torch's way, if it must."""
        pool = self.controller.pool
        assert self.item
        if not pool or not 0 < size <= MAX_RANKS:
            return f"it asks for {size} ranks"
        if hazard := pool.machine.fork_hazard or (self.config.getoption("ranks_spawn") and "as --ranks-spawn asks"):
            return f"it needs new interpreters ({hazard})"
        for base in (base for base in cls.__mro__ if base.__module__ != TORCHS_HARNESS):
            if own := [name for name in _MANAGING if name in vars(base)]:
                return f"it has its own {own[0]}"
        if changed := self.config.stash[VARIABLES].changed_in(environment):
            return f"it sets {changed[0]}, which only a new interpreter would read"
        if at_import(self.item).drew_unseeded:
            return "its module draws unseeded random numbers at import, which forks would share"
        return ""

    def timeout_of(self, test_id: str) -> float:
        seconds: float = self.config.getoption("ranks_timeout") or sys.modules[TORCHS_HARNESS].get_timeout(test_id)
        return min(seconds, MAX_TIMEOUT)

    @contextlib.contextmanager
    def ranks(
        self, launches: Sequence[Launch], is_continuous: bool, environment: dict[str, str], timeout: float
    ) -> Iterator[Supervisor]:
        assert self.item and self.controller.pool
        task = RunProcess(tuple(launches), is_continuous, environment, os.getcwd())
        folder, live = private.new_folder(self.config, "ranks"), live_output(self.config)
        warm = ("dtensor", *parts_to_warm(self.item)) if "torch.distributed.tensor" in sys.modules else ()
        seed = self.config.getoption("ranks_seed") or 0
        try:
            with self.controller.pool.job(task, len(launches), folder, timeout, warm, live, seed=seed) as supervisor:
                yield supervisor
        finally:
            if live:
                live.flush()

    def hear(self, logs: Sequence[RankLog], ending: Ending | None) -> RuntimeError | None:
        """Attach the ranks' output to the current test. torch's harness raises RuntimeError for any failure."""
        assert self.item
        for log in logs:
            for stream, data in (("stdout", log.stdout), ("stderr", log.stderr)):
                if self.config.getoption("capture") != "no":
                    self.item.add_report_section("call", f"{stream} rank {log.rank}", data.decode(errors="replace"))
                data.clear()
        cause = next(iter(ending.faults), None) if ending else None
        self.why_not, self.facts = "", rank_facts(logs, rerun_command(self.item), cause.rank if cause else None)
        if not (ending and cause):
            return None
        context = "\n".join([*ending.aftermath(cause), f"rerun: {rerun_command(self.item)}"])
        return RuntimeError("\n\n".join(filter(None, [cause.headline, cause.detail, context])))
