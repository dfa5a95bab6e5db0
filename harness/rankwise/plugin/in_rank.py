"""Runs in a rank: put one item through pytest's own protocol, and send what pytest reports to the controller."""

import os
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from rankwise.internals.startup import hide_structured_trace
from rankwise.plugin import private
from rankwise.plugin.fixtures import SHAPE
from rankwise.plugin.hypothesis_sync import synchronise_examples
from rankwise.plugin.marker import RANK_CONTEXT
from rankwise.plugin.reruns import ERROR
from rankwise.ranks.rank_context import RankContext
from rankwise.records.mesh import MeshShape
from rankwise.records.reported import VERDICTS
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict

# On the report of a failed check.
SIGNATURE = "rankwise_signature"
# pytest walks a file's syntax tree for each frame that it shows: seconds on every rank, for a stack overflow.
_MAX_FRAMES_WITH_SOURCE = 500

# In a rank only the relay gets these calls. The terminal, JUnit XML and xdist get the controller's merged version.
_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
    "pytest_enter_pdb",
)


@dataclass(frozen=True)
class SerializedReport:
    """One of a rank's test reports, on its way to the controller."""

    data: dict[str, Any]


@dataclass(frozen=True)
class SerializedWarning:
    """One of a rank's warnings, on its way to the controller."""

    data: dict[str, Any]


@dataclass(frozen=True)
class MeasuredUsage:
    """The usage of one of the test's checks, as results store it."""

    entry: dict[str, Any]


@dataclass(frozen=True)
class Expectation:
    """An inline expectation that a rank met under EXPECTTEST_ACCEPT."""

    path: str
    line: int
    actual: str


@dataclass(frozen=True)
class RunItem:
    """The task of a marked test's ranks. `rank_session` collects the item that it names, and calls it with that."""

    nodeid: str
    # The names of its classes and its function.
    names: tuple[str, ...]
    # What is between the brackets of a parametrized test's name.
    call_id: str | None
    shape: MeshShape
    path: str
    # That of the xdist worker which runs it.
    worker_input: dict[str, Any] | None
    # The module's code as pytest runs it, marshalled, if the rank would otherwise have to make it.
    code: bytes | None = None

    def __call__(self, context: RankContext, item: pytest.Item) -> None:
        config = item.config
        config.stash[RANK_CONTEXT] = context
        config.stash[SHAPE] = self.shape
        _redirect_reports(config, context)
        context.init_process_group()
        hide_structured_trace()
        synchronise_examples(item, context.seed)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)


class _Relay:
    """The plugin in a rank that runs the test once, and sends its reports to the controller."""

    def __init__(self, config: pytest.Config, context: RankContext) -> None:
        self.config = config
        self.context = context
        self.called = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        private.run_phases(item)
        for entry in (entry for verdict in VERDICTS for entry in verdict.stored_usage()):
            self.context.send(MeasuredUsage(entry))
        try:
            private.report_stray_exceptions(self.config)
        except Exception as error:
            self.context.fail("".join(traceback.format_exception_only(error)).strip(), traceback.format_exc())
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self.called:
            pytest.fail("a plugin tried the test again within one rank; use pytest-rerunfailures", pytrace=False)
        self.called = True

    # pytest-timeout's signal cannot interrupt a collective, so the controller keeps its time.
    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self.context.limit_time(settings.timeout)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        self.context.limit_time(None)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        reported = SerializedReport(self.config.hook.pytest_report_to_serializable(config=self.config, report=report))
        self.context.send(reported)
        if is_subtest(report):
            return
        is_xfail = failed_as_expected(report)
        if is_xfail or (report.failed and not passed_unexpectedly(report)):
            crash = getattr(report.longrepr, "reprcrash", None)
            summary = crash.message if crash else report.longreprtext or str(getattr(report, "wasxfail", ""))
            self.context.fail(summary, at=report.stop, payload=report.when, expected=is_xfail)
        elif report.skipped:
            self.context.mark_skipped()

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        """The controller has the warnings of configuration and collection already."""
        if when == "runtest":
            from xdist.remote import serialize_warning_message

            self.context.send(SerializedWarning(serialize_warning_message(warning_message)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        if call.excinfo and _count_frames(call.excinfo.value) > _MAX_FRAMES_WITH_SOURCE:
            self.config.option.tbstyle = "native"
        report = yield
        # Values that are not plain data could not be sent.
        report.user_properties = [(name, _plain(value)) for name, value in report.user_properties]
        verdict = getattr(call.excinfo.value, "verdict", None) if call.excinfo else None
        if isinstance(verdict, Verdict):
            vars(report)[SIGNATURE] = verdict_signature(verdict)
        if call.excinfo and report.failed:
            self.context.prompts.post_mortem(call.excinfo.value, report.longreprtext)
            vars(report)[ERROR] = call.excinfo.typename, call.excinfo.exconly().partition(": ")[2]
        return report


def is_subtest(report: pytest.TestReport) -> bool:
    return type(report) is not pytest.TestReport


def failed_as_expected(report: pytest.TestReport) -> bool:
    return report.skipped and hasattr(report, "wasxfail")


def passed_unexpectedly(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith(("[XPASS(strict)]", "Unexpected success"))


def _count_frames(error: BaseException) -> int:
    frames = 0
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error, lookup_lines=False)
    while link:
        frames += len(link.stack)
        link = link.__cause__ or link.__context__
    return frames


def _plain(value: object) -> object:
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def _redirect_reports(config: pytest.Config, context: RankContext) -> None:
    """Send the reports to the controller alone, and keep out of its temporary folders."""
    private.unhook(config, _REPORTING_HOOKS)
    config.pluginmanager.register(_Relay(config, context))
    own = Path(context.config.folder, f"rank{context.config.rank}")
    own.mkdir()
    private.move_temporary_folders(config, own)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        _forward_expectations(context)


def _forward_expectations(context: RankContext) -> None:
    """Have expecttest send each new text to the controller, which alone rewrites files."""
    import expecttest

    def forward(pos: expecttest.PositionInfo, actual: str, debug_suffix: str) -> None:
        context.send(Expectation(pos.filename, pos.lineno, actual))

    expecttest._accept_output = forward
