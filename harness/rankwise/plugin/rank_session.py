"""Runs in a parent and its ranks: a pytest run that stops before any of the project's code, and goes on in each rank.

There it loads the `conftest.py` files, collects one test from its module, and never gets to write a report.
"""

import fnmatch
import os
import pdb  # noqa: F401  # pytest would import it in every rank.
import sys
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.in_rank import RunItem
from rankwise.plugin.marker import COLLECTED_AS, RANK_SESSION
from rankwise.ranks.rank_context import RankContext

# The controller has acted on these. Again in a rank, they would start workers, or empty files and folders.
_OPTIONS_IN_A_RANK = {
    "capture": "no",
    "log_file_mode": "a",
    "cov_append": True,
    "numprocesses": 0,
    **dict.fromkeys(["looponfail", "pyargs", "usepdb", "lf", "stepwise"], False),
    **dict.fromkeys(["cacheclear", "clean_alluredir"], False),
    **dict.fromkeys(["debug", "xmlpath", "htmlpath", "report_log"], None),
}


@dataclass(frozen=True)
class PytestEntry:
    """The `Entry` of parents that a pytest run starts. It runs pytest with the controller's arguments."""

    arguments: tuple[str, ...]

    def __call__(self, become_rank: Callable[[], RankContext]) -> None:
        session = _RankSession(become_rank)
        status = pytest.main(list(self.arguments), plugins=[session])
        if session.context is None:
            sys.exit(status)
        if session.internal_error:
            summary = f"pytest or a plugin failed in this rank: {session.internal_error.strip().splitlines()[-1]}"
            session.context.fail(summary, session.internal_error)
            session.context.finish()
        summary = f"this rank could not collect the test (pytest's exit status: {int(status)})"
        hint = "Each rank imports the test's module for itself, so the test's id must be the same in every process."
        session.context.fail(summary, "\n".join(session.errors) or hint)
        session.context.finish()


def _compile_patterns(config: pytest.Config) -> None:
    """`fnmatch` keeps those that it has met, and each rank's collection would meet these."""
    for pattern in (each for name in ("norecursedirs", "python_files") for each in config.getini(name)):
        fnmatch.fnmatch("", pattern)


class _RankSession:
    """The plugin that forks the ranks in the midst of pytest's start, and has each run its one test."""

    def __init__(self, become_rank: Callable[[], RankContext]) -> None:
        self.__name__ = RANK_SESSION
        self.become_rank = become_rank
        self.context: RankContext | None = None
        self.item: pytest.Item | None = None
        self.errors: list[str] = []
        self.internal_error: str | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        private.search_only_for_known_fixtures(early_config)
        _compile_patterns(early_config)
        self.context = self.become_rank()
        task = self.context.task
        if not isinstance(task, RunItem):
            private.stop_rewriting_asserts(early_config)
            self.context.run_task()
        self.task = task
        if task.code:
            private.use_rewritten_module(task.path, task.code)
        vars(early_config.known_args_namespace).update(_OPTIONS_IN_A_RANK)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTIONS_IN_A_RANK)
        config.args = [self.task.path]
        if self.task.worker_input is not None:  # Plugins then leave the work of xdist's controller to it.
            vars(config).update(workerinput=self.task.worker_input, workeroutput={})
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        self.terminal = private.redirect_terminal(session.config, open(os.devnull, "w"))  # noqa: SIM115
        private.unhook(session.config, ["pytest_report_header", "pytest_report_collectionfinish"])
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str) -> list[Any] | None:
        """Collect none of the module's other tests."""
        return None if name in self.task.names else []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        result = yield
        private.keep_one_call(metafunc, self.task.call_id)
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.internal_error = "".join(traceback.format_exception(excinfo.value))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.stash.get(COLLECTED_AS, item.nodeid) == self.task.nodeid:
            self.item = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self.item and self.context:
            private.redirect_terminal(session.config, self.terminal)
            self.context.run_task(self.item)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self.item is None:
                private.unhook(session.config, ["pytest_sessionfinish", "pytest_unconfigure"])
