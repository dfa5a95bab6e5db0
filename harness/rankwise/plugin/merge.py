"""Runs in the controller: make one test's reports out of what its ranks reported, and how they ended."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import pytest

from rankwise.plugin.in_rank import SerializedReport, is_subtest
from rankwise.ranks.job_result import JobResult, RankFailure
from rankwise.records.mesh import name_ranks

Phase = Literal["setup", "call", "teardown"]
PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")


class Merger:
    """Makes the reports of one test out of one job's result."""

    def __init__(self, item: pytest.Item, job_result: JobResult, rerun: str, started: float) -> None:
        self.item = item
        self.job_result = job_result
        self.rerun = rerun
        self.started = started
        config = item.config
        self.received: list[tuple[int, pytest.TestReport]] = [
            (log.rank, config.hook.pytest_report_from_serializable(config=config, data=message.data))
            for log in job_result.logs
            for message in log.messages
            if isinstance(message, SerializedReport)
        ]
        self.phases = {(rank, r.when): r for rank, r in self.received if not is_subtest(r)}
        self.skips = {
            rank: report.longrepr[2].removeprefix("Skipped: ")
            for (rank, _), report in self.phases.items()
            if report.skipped and not hasattr(report, "wasxfail") and isinstance(report.longrepr, tuple)
        }
        self.failing_rank: int | None = None
        self.last_phase: Phase = "setup" if config.getoption("setuponly") else "call"

    def reports(self, with_output: bool) -> list[pytest.TestReport]:
        """The reports of setup, any subtests, the call and teardown. There is no call if setup ended the test."""
        failures = self.job_result.failures
        in_teardown = [f for f in failures if f.payload == "teardown" and not f.consequence]
        in_teardown.sort(key=lambda failure: failure.expected)
        earlier = [f for f in failures if f not in in_teardown]
        if in_teardown and self._all_reported(self.last_phase):
            earlier = [f for f in earlier if not f.consequence]
        main_report = self._decide(earlier)
        reports = (
            [main_report] if main_report.when == "setup" else [self._passed("setup"), *self._subtests(), main_report]
        )
        reports.append(self._report_of(in_teardown[0]) if in_teardown else self._passed("teardown"))
        if main_report.passed and any(report.failed for report in reports[1:-2]):
            # unittest's subTest leaves the test itself passed.
            self._fail(main_report, "a subtest failed")
        sections = list(self._sections(with_output))
        for report in reports:
            report.nodeid = self.item.nodeid
            report.sections = sections if report is main_report or report is reports[-1] else []
        return reports

    def _decide(self, failures: list[RankFailure]) -> pytest.TestReport:
        """The report that gives the test its outcome. `failures` are those before teardown."""
        causes = [failure for failure in failures if not failure.consequence]
        unexpected = [failure for failure in causes if not failure.expected]
        if unexpected:
            return self._report_of(unexpected[0])
        if self.skips:
            skipped = [report for (rank, _), report in self.phases.items() if rank in self.skips and report.skipped]
            if len(self.skips) == len(self.job_result.logs) and not failures:
                return skipped[0]
            self.failing_rank = min(self.skips)
            reason = self.skips[self.failing_rank]
            return self._failed("call", f"{name_ranks(self.skips)} skipped ({reason}), but the other ranks went on")
        if causes:
            return self.phases[causes[0].rank, causes[0].payload]
        if failures:
            # These ranks only lost a peer. It may have left without a collective in which they waited.
            return self._report_of_mismatch() or self._report_of(failures[0])
        if not self._all_reported(self.last_phase):
            return self._failed("call", "a rank did not run the test")
        for (rank, when), report in self.phases.items():
            if when == "call" and report.failed:
                self.failing_rank = rank
                return report
        # A failed teardown may have left collectives out, and is reported in its own right.
        mismatch = None if self.job_result.failures else self._report_of_mismatch()
        return mismatch or self._passed(self.last_phase)

    def _report_of_mismatch(self) -> pytest.TestReport | None:
        if not (difference := self.job_result.collective_mismatch()):
            return None
        self.failing_rank = difference.rank
        return self._failed("call", difference.words)

    def _all_reported(self, phase: Phase) -> bool:
        return all((log.rank, phase) in self.phases for log in self.job_result.logs)

    def _report_of(self, failure: RankFailure) -> pytest.TestReport:
        """The report of a failure, under its rank's name."""
        self.failing_rank = failure.rank
        who = f"rank {failure.rank}"
        report = self.phases.get((failure.rank, failure.payload))
        if report is None:
            return self._failed("call", failure.headline, failure.detail, failure)
        if failure.consequence:
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        text: Any = report.longrepr
        if crash := getattr(text, "reprcrash", None):
            crash.message = f"{who}: {crash.message}"
            text.addsection(f"{who} failed first", self._footer(failure))
        else:
            report.longrepr = f"{who}: {text}\n\n{self._footer(failure)}"
        return report

    def _footer(self, cause: RankFailure | None) -> str:
        """What the other ranks did, and the command that runs the test again."""
        skips = [f"rank {rank}: skipped ({reason})" for rank, reason in self.skips.items()]
        return "\n".join([*skips, *self.job_result.secondary_failures(cause), f"rerun: {self.rerun}"])

    def _failed(
        self, when: Phase, headline: str, detail: str = "", cause: RankFailure | None = None
    ) -> pytest.TestReport:
        return self._fail(self._passed(when), headline, detail, cause)

    def _fail(
        self, report: pytest.TestReport, headline: str, detail: str = "", cause: RankFailure | None = None
    ) -> pytest.TestReport:
        vars(report).pop("wasxfail", None)
        report.outcome = "failed"
        report.longrepr = "\n\n".join(filter(None, [headline, detail, self._footer(cause)]))
        return report

    def _passed(self, when: Phase) -> pytest.TestReport:
        """The slowest rank's passing report, or a new one."""
        passed = [report for (_, phase), report in self.phases.items() if phase == when and report.passed]
        if passed:
            slowest = max(passed, key=lambda report: report.duration)
            slowest.user_properties = list(dict.fromkeys(p for report in passed for p in report.user_properties))
            return slowest
        now = time.time()
        start = self.started if when == "call" else now
        keywords: dict[str, Literal[1]] = dict.fromkeys(self.item.keywords, 1)
        return pytest.TestReport(
            self.item.nodeid, self.item.location, keywords, "passed", None, when, (), now - start, start, now
        )

    def _subtests(self) -> Iterator[pytest.TestReport]:
        """The first rank's subtests, and the other ranks' failed ones."""
        for rank, report in self.received:
            if is_subtest(report) and (rank == 0 or report.failed):
                crash = getattr(report.longrepr, "reprcrash", None)
                if report.failed and crash:
                    crash.message = f"rank {rank}: {crash.message}"
                yield report

    def _sections(self, with_output: bool) -> Iterator[tuple[str, str]]:
        for log in self.job_result.logs:
            for stream, data in (("stdout", log.stdout), ("stderr", log.stderr)):
                if data and with_output:
                    notice = f"[the first {log.cut[stream]:,} bytes were cut]\n" if log.cut[stream] else ""
                    yield f"Captured {stream} rank {log.rank}", notice + data.decode(errors="replace")
            # A later phase's report repeats the sections of the earlier ones.
            reports = [self.phases[log.rank, when] for when in PHASES if (log.rank, when) in self.phases]
            for title, text in reports[-1].sections if reports else ():
                yield f"{title} (rank {log.rank})", text
