"""pytest-rerunfailures decides whether a `ranks` test is tried again. Each try gets new ranks."""

import builtins
from collections.abc import Callable
from typing import Any

import pytest

# On a failed report from a rank: the exception's class name and text.
ERROR = "rankwise_error"


def run_with_reruns(
    item: pytest.Item, nextitem: pytest.Item | None, try_once: Callable[[], list[pytest.TestReport]]
) -> bool:
    """Run pytest-rerunfailures' protocol around `try_once`. False if it is absent, or has no reruns for this test."""
    manager = item.config.pluginmanager
    plugin = next((p for p in manager.get_plugins() if getattr(p, "__name__", "") == "pytest_rerunfailures"), None)
    if plugin is None:
        return False

    def one_try(*_: Any, **__: Any) -> list[pytest.TestReport]:
        reports = try_once()
        for report in reports:
            _show_to(plugin, item, report)
        return reports

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(plugin, "runtestprotocol", one_try)
        return bool(vars(plugin)["pytest_runtest_protocol"](item=item, nextitem=nextitem))


def _show_to(plugin: object, item: pytest.Item, report: Any) -> None:
    """Call that plugin's `pytest_runtest_makereport` for a report that was made in a rank.

    There it applies `--only-rerun` and the like, for which it needs an exception of the right name and text.
    """

    def replay() -> None:
        if report.failed:
            name, text = getattr(report, ERROR, ("Failed", report.longreprtext))
            base = getattr(builtins, name, Exception)
            raise type(name, (base,), {"__init__": lambda self: None, "__str__": lambda self: text})()

    manager = item.config.pluginmanager
    others = [other for other in manager.get_plugins() if other is not plugin]
    hook = manager.subset_hook_caller("pytest_runtest_makereport", others)
    hook.call_extra([lambda: report], {"item": item, "call": pytest.CallInfo.from_call(replay, report.when)})
