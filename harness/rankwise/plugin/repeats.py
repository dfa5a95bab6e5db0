"""`--ranks-reruns`: run each selected test several times, and say how often it failed."""

from collections import Counter

import pytest

from rankwise.plugin.in_rank import failed_as_expected
from rankwise.plugin.marker import RANK_CONTEXT
from rankwise.records.errors import UsageError

_OF_DISABLED_TESTS = 10


def install(config: pytest.Config) -> None:
    times, are_disabled = config.getoption("ranks_reruns"), config.getoption("ranks_rerun_disabled")
    if times is not None and times < 1:
        raise UsageError("--ranks-reruns must be at least 1")
    if times or are_disabled:
        config.pluginmanager.register(Repeater(times or _OF_DISABLED_TESTS, are_disabled), "rankwise-repeats")


class Repeater:
    def __init__(self, times: int, are_disabled: bool) -> None:
        self.times = times
        self.are_disabled = are_disabled
        self.repeating = False
        self.outcome_counts: dict[str, Counter[str]] = {}
        self.phase_outcomes: dict[str, set[str]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if self.repeating or RANK_CONTEXT in item.config.stash:
            return None
        self.repeating = True
        try:
            for _ in range(self.times):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        finally:
            self.repeating = False
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        seen = self.phase_outcomes.setdefault(report.nodeid, set())
        if failed_as_expected(report):
            seen.add("failed" if self.are_disabled else "xfailed")
        else:
            seen.add(report.outcome if report.outcome in ("passed", "skipped") else "failed")
        if report.when not in ("setup", "call"):
            outcome = next(name for name in ("failed", "xfailed", "skipped", "passed") if name in seen)
            self.outcome_counts.setdefault(report.nodeid, Counter())[outcome] += 1
            seen.clear()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for test, counts in self.outcome_counts.items():
            if not self.are_disabled:
                others = "".join(f", {counts[name]} {name}" for name in ("skipped", "xfailed") if counts[name])
                terminalreporter.write_line(f"{counts['failed']} of {counts.total()} failed{others}: {test}")
                continue
            if counts["failed"]:
                state = "flaky" if counts["passed"] else "still failing"
            else:
                state = "skipped" if counts["skipped"] else "ready to enable"
            terminalreporter.write_line(f"{state}: {test} ({counts['passed']} of {counts.total()} passed)")
