"""Runs in a rank: put one item through pytest's own protocol, and send what pytest reports to the controller."""

import contextlib
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import pytest

from rankwise.internals.startup import hide_structured_trace
from rankwise.plugin.fixtures import SHAPE
from rankwise.plugin.marker import COLD_RANK, COLLECTED_AS, MEMBER
from rankwise.ranks.member import Member
from rankwise.records.mesh import MeshShape

# In a rank only the relay hears these; the terminal, JUnit XML and xdist hear the controller's merged version.
_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
    "pytest_enter_pdb",
)


@dataclass(frozen=True)
class Reported:
    data: dict[str, Any]


@dataclass(frozen=True)
class Warned:
    data: dict[str, Any]


@dataclass(frozen=True)
class Expectation:
    """An inline expectation that a rank met under EXPECTTEST_ACCEPT."""

    path: str
    line: int
    actual: str


@dataclass(frozen=True)
class RunItem:
    """The task of a test's ranks."""

    # Filled before the fork, so it is empty only in a rank that started as a new interpreter.
    collected: ClassVar[dict[str, pytest.Item]] = {}

    nodeid: str
    shape: MeshShape
    path: str
    arguments: tuple[str, ...]
    directory: str
    rootdir: str

    def __call__(self, member: Member) -> NoReturn:
        if self.nodeid in self.collected:
            self.run(self.collected[self.nodeid], member)
        os.chdir(self.directory)
        status = pytest.main([f"--rootdir={self.rootdir}", *self.arguments], plugins=[_ColdRank(self, member)])
        raise RuntimeError(f"a new interpreter could not collect {self.nodeid} (pytest's exit status: {status})")

    def run(self, item: pytest.Item, member: Member) -> NoReturn:
        config = item.config
        config.stash[MEMBER], config.stash[SHAPE] = member, self.shape
        _take_over(config, member)
        member.join()
        hide_structured_trace()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        member.finish()


class _ColdRank:
    """Makes a pytest run collect one file, run one item, and never reach the point where it writes reports."""

    def __init__(self, task: RunItem, member: Member) -> None:
        self.__name__ = COLD_RANK
        self.task, self.member = task, member
        self.item: pytest.Item | None = None
        self.stdout = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        early_config.known_args_namespace.cov_append = True
        early_config.known_args_namespace.numprocesses = 0
        early_config.known_args_namespace.capture = "no"
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        vars(config.option).update(numprocesses=0, cacheclear=False, lf=False, capture="no", cov_append=True)
        config.args = [self.task.path]
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.stash.get(COLLECTED_AS, item.nodeid) == self.task.nodeid:
            self.item = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        if self.item:
            sys.stdout.flush()
            os.dup2(self.stdout, 1)
            self.task.run(self.item, self.member)
        return True


class _Relay:
    def __init__(self, config: pytest.Config, member: Member) -> None:
        self.config, self.member = config, member

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        reported = Reported(self.config.hook.pytest_report_to_serializable(config=self.config, report=report))
        self.member.note(reported)
        if is_subtest(report):
            return
        if (report.failed and not passed_unexpectedly(report)) or (report.skipped and hasattr(report, "wasxfail")):
            crash = getattr(report.longrepr, "reprcrash", None)
            summary = crash.message if crash else report.longreprtext or str(getattr(report, "wasxfail", ""))
            self.member.fail(summary, at=report.stop, payload=report.when)
        elif report.skipped:
            self.member.withdraw()

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        from xdist.remote import serialize_warning_message

        self.member.note(Warned(serialize_warning_message(warning_message)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        report = yield
        # Values that are not plain data could not be sent.
        report.user_properties = [(name, _plain(value)) for name, value in report.user_properties]
        return report


def is_subtest(report: pytest.TestReport) -> bool:
    return type(report) is not pytest.TestReport


def passed_unexpectedly(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith(("[XPASS(strict)]", "Unexpected success"))


def _plain(value: object) -> object:
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def _take_over(config: pytest.Config, member: Member) -> None:
    """Cut this copy of pytest off from the controller's terminal, capture files and temporary folders."""
    for name in _REPORTING_HOOKS:
        hook = getattr(config.hook, name)
        for implementation in hook.get_hookimpls():
            hook._remove_plugin(implementation.plugin)
    config.pluginmanager.register(_Relay(config, member))
    vars(config.option).update(usepdb=False, trace=False)
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        # Keep the old one alive: when collected, it would close descriptors that are in use again.
        capture.inherited = capture._global_capturing
        for target, stream in ((1, capture.inherited.out), (2, capture.inherited.err)):
            # Log handlers made during collection, such as torch's, still write to its files.
            with contextlib.suppress(AttributeError, OSError):
                os.dup2(target, stream.tmpfile.fileno())
        capture._method, capture._global_capturing = "no", None
        capture.start_global_capturing()
    own = Path(member.seat.folder, f"rank{member.seat.rank}")
    own.mkdir()
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = own
    if os.environ.get("EXPECTTEST_ACCEPT"):
        _forward_expectations(member)


def _forward_expectations(member: Member) -> None:
    import expecttest

    def forward(pos: expecttest.PositionInfo, actual: str, debug_suffix: str) -> None:
        member.note(Expectation(pos.filename, pos.lineno, actual))

    expecttest._accept_output = forward
