"""A plugin that `verify-fix` loads: it picks and orders the tests as a `Gate` says, and records what they reach."""

import json
import math
import pickle
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from rankwise.plugin.marker import RANK_SESSION, torch_base_class
from rankwise.ranks.reach import ALL_TESTS, IN_PYTEST, LineTracer, Recording
from rankwise.records.gate import OPTION, Gate
from rankwise.system.atomic import write_atomically

# After the first regression, the tests get so long to show more of them.
_SECONDS_AFTER_A_REGRESSION = 10


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OPTION, type=Path)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    _install(early_config, early_config.known_args_namespace.ranks_gate)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    _install(config, config.getoption(OPTION))


def _install(config: pytest.Config, path: Path | None) -> None:
    if path and not any(map(config.pluginmanager.has_plugin, (RANK_SESSION, "rankwise-gate"))):
        config.pluginmanager.register(_Gatekeeper(pickle.loads(path.read_bytes()), config), "rankwise-gate")


def _kind_of(item: pytest.Item) -> str:
    if item.get_closest_marker("ranks"):
        return "marked"
    return "adopted" if item.config.getoption("ranks_adopt") and torch_base_class(item) else "plain"


class _Gatekeeper:
    def __init__(self, gate: Gate, config: pytest.Config) -> None:
        self.gate = gate
        self.config = config
        self.stop_at = math.inf
        recording = Recording(gate.folder, gate.records_lines)
        self.recorder = LineTracer(recording, watches_programs=True) if gate.records_reach else None
        if self.recorder:
            self.recorder.begin(ALL_TESTS)
            self.recorder.see_file(str(config.inipath))
            if "torch" in sys.modules:  # Another plugin has imported it unseen.
                self.recorder.lose_track()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        collected = {item.nodeid: [str(item.path), _kind_of(item)] for item in items}
        write_atomically(self.gate.collected, json.dumps(collected))
        kept = [item for item in items if item.nodeid not in self.gate.left_out]
        # A class's or a module's tests that share their process or their ranks stay together.
        groups = {item: item.nodeid if _kind_of(item) == "marked" else item.parent for item in kept}
        places: dict[object, tuple[float, int]] = {}
        for number, item in enumerate(kept):
            own = self.gate.seconds.get(item.nodeid, 0), number
            places[groups[item]] = min(own, places.get(groups[item], own))
        items[:] = sorted(kept, key=lambda item: places[groups[item]]) if self.gate.seconds else kept

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if self.recorder:
            self.recorder.begin(IN_PYTEST)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self.recorder:
            # Other tests of the file may use the same ranks, or what those have found.
            has_own_ranks = _kind_of(item) == "marked" or torch_base_class(item) == "MultiProcessTestCase"
            self.recorder.childrens_label = item.nodeid if has_own_ranks else f"{item.nodeid.partition('::')[0]}::"
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.nodeid in self.gate.must_pass:
            self.stop_at = min(self.stop_at, time.monotonic() + _SECONDS_AFTER_A_REGRESSION)
        if report.when == "teardown" and time.monotonic() > self.stop_at and not hasattr(self.config, "workerinput"):
            runner: Any = self.config.pluginmanager.get_plugin("dsession") or self.session
            runner.shouldstop = "a test has broken"
            self.gate.stopped.touch()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self.gate.left_out:
            session.exitstatus = pytest.ExitCode.OK
        if self.recorder:
            self.recorder.end()
