"""`--ranks-results`, `--ranks-resume` and `--ranks-shard`."""

import argparse
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Generator
from importlib.metadata import version
from typing import Any

import pytest

from rankwise.plugin.controller import rerun_command
from rankwise.plugin.in_rank import SIGNATURE, failed_as_expected
from rankwise.plugin.workers import is_distributing
from rankwise.ranks.machine import BackendPolicy, Machine
from rankwise.records.errors import UsageError
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, RunShard
from rankwise.records.signature import signature

DISABLED_REASON = "on the disabled list: "
_DONE = "rankwise_done"
_LOG = pytest.StashKey[ResultLog]()
# With these, pytest runs no test.
_NO_TEST_OPTIONS = ("collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def write_placeholder(config: pytest.Config) -> None:
    """Write the results file's placeholder before any `conftest.py` is imported.

    A run that dies there must not leave the last run's pass as the newest result.
    """
    options = config.known_args_namespace
    is_follower = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    if options.ranks_results and not (is_follower or _is_xdist_worker() or _runs_no_test(options)):
        config.stash[_LOG] = _open_log(config, options)
        config.stash[_LOG].write_placeholder()


def _is_xdist_worker() -> bool:
    """Whether xdist started this process as a worker.

    It has no `workerinput` yet, and xdist's variables are also set in any pytest that a worker's tests start.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "__channelexec__" in callers


def _runs_no_test(options: argparse.Namespace) -> bool:
    return any(getattr(options, name, None) for name in _NO_TEST_OPTIONS)


def _open_log(config: pytest.Config, options: argparse.Namespace) -> ResultLog:
    shard = RunShard.parse(options.ranks_shard) if options.ranks_shard else None
    return ResultLog(
        config.invocation_params.dir / options.ranks_results, options.ranks_resume, version("torch"), shard
    )


def install(config: pytest.Config) -> None:
    path = config.getoption("ranks_results")
    shard = RunShard.parse(config.option.ranks_shard) if config.option.ranks_shard else None
    if config.getoption("ranks_resume") and not path:
        raise UsageError("--ranks-resume needs --ranks-results FILE")
    # A worker takes its controller's list, since the file grows while workers collect.
    done = set(getattr(config, "workerinput", {}).get(_DONE, ()))
    if path and not hasattr(config, "workerinput") and not _runs_no_test(config.option):
        log = config.stash.get(_LOG, None) or _open_log(config, config.option)
        log.select(_selection(config))
        recorder = ResultsWriter(config, log)
        config.pluginmanager.register(recorder, "rankwise-results")
        done = set(recorder.log.earlier)
    if path or shard:
        config.pluginmanager.register(Selector(shard, done), "rankwise-selector")


def _selection(config: pytest.Config) -> object:
    """All that chooses the tests. A test that a later run with the same selection lacks has vanished."""
    if any(config.getoption(name, None) for name in ("lf", "stepwise", "ranks_rerun_disabled")):
        return uuid.uuid4()  # These choose other tests each time.
    start = config.invocation_params.dir
    paths = sorted(os.path.relpath(start / path, config.rootpath) for path in config.args)
    options = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "ranks_backend")
    return paths, [config.getoption(name, None) for name in options]


def deselect(config: pytest.Config, items: list[pytest.Item], keep: Callable[[pytest.Item], bool]) -> None:
    """Deselect the items for which `keep` is false."""
    kept: dict[bool, list[pytest.Item]] = {True: [], False: []}
    for item in items:
        kept[keep(item)].append(item)
    if kept[False]:
        config.hook.pytest_deselected(items=kept[False])
        items[:] = kept[True]


class Selector:
    """The plugin that leaves out other shards' tests and those that are done. It is in every process that collects."""

    def __init__(self, shard: RunShard | None, done: set[str]) -> None:
        self.shard = shard
        self.done = done
        self.emptied = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        selected = bool(items)
        deselect(config, items, self._is_wanted)
        self.emptied = selected and not items
        getattr(config, "workeroutput", {})["rankwise_emptied"] = self.emptied

    def _is_wanted(self, item: pytest.Item) -> bool:
        return item.nodeid not in self.done and (not self.shard or self.shard.holds(item.nodeid))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.emptied |= getattr(node, "workeroutput", {}).get("rankwise_emptied", False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        torch = getattr(sys.modules.get("torch"), "__file__", None)
        vars(report)["rankwise"] = {
            "rerun": rerun_command(item),
            "torch_paths": [os.path.dirname(torch)] if torch else [],
        }
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.emptied and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


class ResultsWriter:
    """The plugin that writes the results file. It is in the one process that gets every report."""

    def __init__(self, config: pytest.Config, log: ResultLog) -> None:
        self.log = log
        self.torch = log.torch
        # The reports so far of each test that is running.
        self.open: dict[str, list[pytest.TestReport]] = {}
        self.broken_files: set[str] = set()
        self.ended: set[str] = set()
        # A file that failed to collect is tried again, and fails again if it is still broken.
        log.earlier = {test: result for test, result in log.earlier.items() if "::" in test}
        policy = BackendPolicy(config.getoption("ranks_backend"), config.getoption("ranks_share_gpus"))
        gpus = Machine.detect().gpus if any(result.backend for result in log.earlier.values()) else 0
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", sys.maxsize))
        log.refuse_other_setups(lambda size: policy.choose(gpus, min(size, per_node))[0])
        # A worker takes a separate word that is a file for a test's path, so that file must wait for the workers.
        is_separate_word = config.getoption("ranks_results") in config.invocation_params.args
        if is_distributing(config) and is_separate_word and not log.had_results:
            log.remove_placeholder()
        else:
            log.begin()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_DONE] = sorted(self.log.earlier)

    def pytest_runtest_logstart(self) -> None:
        self._store(self.log.begin)

    def _store(self, write: Callable[[], None]) -> None:
        try:
            write()
        except UsageError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and report.nodeid not in self.broken_files:
            self.broken_files.add(report.nodeid)
            text = _text(report)
            lines = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            cause = signature(lines[-1] if lines else text)
            test = report.nodeid.partition("::")[0]
            details = {"collector": report.nodeid}
            result = Result(test, "error", self.torch, self.log.run, signature=cause, message=text, details=details)
            self._store(lambda: self.log.append(result))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        reports = self.open.setdefault(report.nodeid, [])
        if report.when == "setup" and reports:  # Some plugins log no teardown of a try that they repeat.
            self._end_try(reports)
        reports.append(report)
        if report.when not in ("setup", "call"):  # Teardown, or xdist's word that the worker died.
            if not any(map(_is_repeated, reports)):
                self.ended.add(report.nodeid)
            self._end_try(self.open.pop(report.nodeid))

    def _end_try(self, reports: list[pytest.TestReport]) -> None:
        self._store(lambda: self.log.append(self._result(reports)))
        reports.clear()

    def _result(self, reports: list[pytest.TestReport]) -> Result:
        """The result of one try of a test, from its reports."""
        phases = [report for report in reports if type(report) is pytest.TestReport]
        failure = next((r for r in reports if r.failed or _is_repeated(r)), None)
        main_report = failure or next((r for r in phases if r.skipped), reports[-1])
        outcome: str = "failed" if failure else main_report.outcome
        if failure and main_report.when in ("setup", "teardown"):
            outcome = "error"
        elif failed_as_expected(main_report):
            outcome = "xfailed"
        message = _message(main_report)
        cause = getattr(main_report, SIGNATURE, None) or signature(message)
        return Result(
            main_report.nodeid,
            outcome,
            self.torch,
            self.log.run,
            seconds=round(sum(report.duration for report in phases), 3),
            signature=cause if outcome in ("failed", "error", "xfailed") else None,
            details={"reason": main_report.wasxfail} if outcome == "xfailed" else None,
            message=message,
            disabled=outcome == "skipped" and message.startswith(DISABLED_REASON),
            remaining=max(self.session.testscollected - len(self.ended), 0),
            **getattr(reports[-1], "rankwise", {}),
        )

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.log.earlier:
            terminalreporter.write_line(f"rankwise: resumed; {len(self.log.earlier)} tests already had a result")
        for result in self.log.earlier.values():
            if result.failed:
                terminalreporter.write_line(f"FAILED earlier {result.test} - {result.signature}", red=True)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_ok = session.exitstatus == pytest.ExitCode.OK
        found_no_test = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        # After a run that found no test at all, older results must not stand as the newest.
        if is_ok or (found_no_test and not self.log.had_results):
            self.log.close()
        if (is_ok or found_no_test) and any(result.failed for result in self.log.earlier.values()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _is_repeated(report: pytest.TestReport) -> bool:
    """Whether a plugin will try the test again. Those give the failure an outcome of their own, such as `rerun`."""
    return report.outcome not in ("passed", "failed", "skipped")


def _message(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else _text(report)


def _text(report: pytest.TestReport | pytest.CollectReport) -> str:
    """A report's text. `longreprtext` would under xdist start with a line that names the worker."""
    return str(report.longrepr or "").strip()
