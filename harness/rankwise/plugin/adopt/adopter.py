"""Runs in the controller: patch torch's test classes for the run, and count the tests that were adopted."""

import contextlib
import sys
from collections import Counter
from collections.abc import Generator

import pytest

from rankwise.plugin.adopt import continuous, per_test, without_gpus
from rankwise.plugin.adopt.jobs import AdoptedJobs, CurrentTest
from rankwise.plugin.adopt.own_processes import watching_process_starts
from rankwise.plugin.controller import Controller
from rankwise.plugin.marker import TORCH_HARNESS, torch_base_class
from rankwise.records.errors import UsageError

# On a test's reports: empty if it was adopted, or else why not.
_WHY_NOT = "rankwise_not_adopted"
# On the report of a test that ran only because `without_gpus` let it.
_ON_THE_CPU = "rankwise_on_the_cpu"


def install(config: pytest.Config, controller: Controller) -> None:
    if controller.launch:
        raise UsageError("--ranks-adopt cannot be used under torchrun: those classes start their own ranks")
    config.pluginmanager.register(Adopter(AdoptedJobs(config, controller)), "rankwise-adopter")


class Adopter:
    """The plugin of `--ranks-adopt`."""

    def __init__(self, jobs: AdoptedJobs) -> None:
        self.jobs = jobs
        self.test: CurrentTest | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with contextlib.ExitStack() as patches:
            patches.enter_context(watching_process_starts(self._on_process_start))
            if harness := sys.modules.get(TORCH_HARNESS):
                patches.enter_context(per_test.adopting(harness.MultiProcessTestCase, self.jobs))
                patches.enter_context(continuous.adopting(harness.MultiProcContinuousTest, self.jobs))
            return (yield)

    def _on_process_start(self) -> None:
        if self.test:
            self.test.starts_own_processes = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Lease all GPUs for a test of torch's classes. They take GPUs by rank, and some take several for each."""
        picks_gpus = torch_base_class(item) and not item.get_closest_marker("ranks")
        with self.jobs.controller.pool.all_gpus() if picks_gpus else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.test = CurrentTest(item)
        self.jobs.test = self.test
        if self.jobs.without_gpus:
            without_gpus.pretend(without_gpus.devices_for(item))
        if torch_base_class(item) == "MultiThreadedTestCase":
            self.test.why_not = "its ranks are threads"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self.jobs.without_gpus and report.when == "call" and without_gpus.asks_for_gpus(item):
            vars(report)[_ON_THE_CPU] = not report.skipped or hasattr(report, "wasxfail")
        test = self.test
        if not test or test.item is not item or not (torch_base_class(item) or test.starts_own_processes):
            return report
        vars(report).update(test.attributes)
        if report.when == "call" and test.why_not is not None:
            vars(report)[_WHY_NOT] = test.why_not
        elif report.when == "call" and not report.skipped:
            vars(report)[_WHY_NOT] = f"it starts {'its own' if test.starts_own_processes else 'no'} processes"
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        reports = [report for reports in terminalreporter.stats.values() for report in reports]
        why_not = {report.nodeid: getattr(report, _WHY_NOT) for report in reports if hasattr(report, _WHY_NOT)}
        reasons = Counter(why_not.values())
        adopted = reasons.pop("", 0)
        terminalreporter.write_line(f"rankwise: adopted: {adopted}; ran torch's way: {reasons.total()}")
        for reason, count in reasons.items():
            tests = [test for test in why_not if why_not[test] == reason]
            classes = dict.fromkeys(test.split("::")[1].partition("[")[0] for test in tests)
            terminalreporter.write_line(f"  {count} in {', '.join(classes)}: {reason}")
        if self.jobs.without_gpus:
            count = len({report.nodeid for report in reports if getattr(report, _ON_THE_CPU, False)})
            terminalreporter.write_line(
                f"rankwise: {count} tests ask for GPUs, and ran on the CPU (--ranks-backend gloo)"
            )
