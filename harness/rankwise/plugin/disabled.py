"""`--ranks-disabled` and `--ranks-rerun-disabled`."""

import os
from importlib.metadata import version
from typing import Any

import pytest

from rankwise.ci.disabled import UNMATCHED, Entry, platforms_here, read_list, reenabled_issues
from rankwise.plugin.results import DISABLED_REASON, deselect
from rankwise.records.errors import UsageError

PREFIX = "rankwise: disabled list: "
_SHOWN = 20


def install(config: pytest.Config) -> None:
    path = config.getoption("ranks_disabled") or os.environ.get("DISABLED_TESTS_FILE")
    reruns = config.getoption("ranks_rerun_disabled")
    if reruns and not path:
        raise UsageError("--ranks-rerun-disabled needs --ranks-disabled FILE")
    if path:
        entries, warnings = read_list(config.invocation_params.dir / path)
        config.pluginmanager.register(Disabler(entries, warnings, reruns), "rankwise-disabled")


class Disabler:
    """The plugin that skips the tests on the disabled list or, with `reruns`, runs only those."""

    def __init__(self, entries: list[Entry], warnings: list[str], reruns: bool) -> None:
        self.warnings = warnings
        self.reruns = reruns
        self.by_name: dict[str, list[Entry]] = {}
        for entry in entries:
            self.by_name.setdefault(entry.test.partition("[")[0].casefold(), []).append(entry)
        self.unmatched = {entry.key for entry in entries}
        self.platforms = platforms_here(os.environ, version("torch"))
        self.reenabled = reenabled_issues(os.environ)
        self.reenables_all = "*" in os.environ.get("REENABLED_ISSUES", "")
        self.disabled: set[pytest.Item] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        cls = getattr(getattr(item, "cls", None), "__name__", "")
        for entry in self.by_name.get(item.name.partition("[")[0].casefold(), ()):
            if not entry.covers(item.name, cls):
                continue
            self.unmatched.discard(entry.key)
            if not entry.applies(self.platforms):
                continue
            self.disabled.add(item)
            is_reenabled = self.reenables_all or entry.number in self.reenabled
            if not (self.reruns or is_reenabled):
                item.add_marker(pytest.mark.skip(reason=DISABLED_REASON + (entry.url or entry.key)), append=False)

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        getattr(config, "workeroutput", {})["rankwise_unmatched"] = sorted(self.unmatched)
        if self.reruns:
            deselect(config, items, self.disabled.__contains__)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.unmatched &= set(getattr(node, "workeroutput", {}).get("rankwise_unmatched", self.unmatched))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.reruns and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = [*self.warnings, *(f"{key} {UNMATCHED}" for key in sorted(self.unmatched))]
        shown = len(lines) if terminalreporter.config.option.collectonly else _SHOWN
        if len(lines) > shown:
            lines = [*lines[:shown], f"and {len(lines) - shown} more"]
        for line in lines:
            terminalreporter.write_line(PREFIX + line, yellow=True)
