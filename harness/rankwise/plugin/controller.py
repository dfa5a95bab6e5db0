"""Runs in the pytest process or an xdist worker: send each `ranks` test to fresh ranks, and report the result."""

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.debugging import Debugger
from rankwise.plugin.early_start import EarlyStart
from rankwise.plugin.id_options import OptionWatcher, flags_for_ids
from rankwise.plugin.imports import ImportWatcher, import_state_of
from rankwise.plugin.in_rank import Expectation, MeasuredUsage, RunItem, SerializedWarning
from rankwise.plugin.marker import (
    COLLECTED_AS,
    RANK_CONTEXT,
    RanksSpec,
    read_spec,
    refuse_torch_base_class,
    torch_base_class,
)
from rankwise.plugin.merge import Merger
from rankwise.plugin.rank_session import PytestEntry
from rankwise.plugin.reruns import run_with_reruns
from rankwise.plugin.warm_up import parts_to_warm
from rankwise.plugin.workers import SHARED, XdistController, is_distributing, send_to_controller
from rankwise.ranks.host import this_startup
from rankwise.ranks.job_result import JobResult, RankLog
from rankwise.ranks.machine import BackendPolicy, usable_cores
from rankwise.ranks.output import LinePrefixer
from rankwise.ranks.pool import Pool
from rankwise.ranks.protocol import Startup
from rankwise.ranks.seeds import new_job_seed, new_run_seed
from rankwise.ranks.torchrun import TorchrunLaunch
from rankwise.records.errors import UsageError

STARTUP = pytest.StashKey[Startup]()
_SPAWN_REASON = "rankwise_spawn_reason"
_LAUNCH = pytest.StashKey[TorchrunLaunch | None]()


def record_startup(config: pytest.Config) -> None:
    """Record this process's `Startup`. This must come before any of the project's code runs in it."""
    config.stash[_LAUNCH] = TorchrunLaunch.from_environment()
    arguments = (f"--rootdir={config.rootpath}", *map(str, config.invocation_params.args))
    config.stash[STARTUP] = this_startup(PytestEntry(arguments))
    config.pluginmanager.register(ImportWatcher(), "rankwise-imports")


def install(config: pytest.Config) -> "Controller":
    """Register the plugins that run marked tests on ranks."""
    if STARTUP not in config.stash:  # A `conftest.py` has loaded this plugin.
        record_startup(config)
    launch = config.stash[_LAUNCH]
    distributes = is_distributing(config)
    if launch and distributes:
        raise pytest.UsageError("-n cannot be used under torchrun: the launcher already places the processes")
    if distributes and not hasattr(config, "workerinput"):
        config.pluginmanager.register(XdistController(config), "rankwise-xdist")
    if launch and not launch.is_leader:
        from rankwise.plugin.follower import silence

        silence(config)
    controller = Controller(config, launch)
    config.pluginmanager.register(controller, "rankwise-controller")
    config.pluginmanager.register(Debugger(config, controller.pool), "rankwise-debugger")
    config.pluginmanager.register(OptionWatcher(), "rankwise-options")
    # Under xdist, the workers' imports already take the cores.
    if not (launch or distributes or controller.shared or config.option.collectonly or config.getoption("ranks_spawn")):
        config.pluginmanager.register(EarlyStart(config, controller.pool, controller.run_seed), "rankwise-early-start")
    return controller


def live_output(config: pytest.Config) -> LinePrefixer | None:
    """A printer of the ranks' output, if pytest is not to capture it."""
    shows_output = config.getoption("capture") in ("no", "tee-sys") or config.getoption("setupshow")
    return LinePrefixer() if shows_output else None


def report_attributes(logs: Sequence[RankLog], rerun: str, failing_rank: int | None) -> dict[str, Any]:
    """The attributes that a test's reports get from its ranks. `rankwise` holds fields of the results file.

    They are plain data, so they survive the trip from an xdist worker.
    """
    for_results = {
        "rerun": rerun,
        "torch_paths": sorted({log.torch_path for log in logs if log.torch_path}),
        "backend": logs[0].config.backend,
        "devices": [log.config.device for log in logs],
        "failing_rank": failing_rank,
        "collectives_on": sorted({backend for log in logs for backend in log.comm_log.backends}),
        "usage": [message.entry for message in logs[-1].messages if isinstance(message, MeasuredUsage)],
    }
    return {"rankwise": for_results, _SPAWN_REASON: next((log.spawn_reason for log in logs if log.spawn_reason), None)}


def rerun_command(item: pytest.Item, seed: int | None = None) -> str:
    """The pytest command that runs this one test again."""
    config = item.config
    name = item.stash.get(COLLECTED_AS, item.nodeid).partition("::")[2]
    target = f"{os.path.relpath(item.path, config.invocation_params.dir)}::{name}"
    backend = config.getoption("ranks_backend")
    flags = [flag for flag in ("--ranks-share-gpus", "--ranks-spawn") if config.getoption(flag)]
    if backend != "auto":
        flags.append(f"--ranks-backend={backend}")
    if seed is not None:
        flags.append(f"--ranks-seed={seed}")
    if config.getoption("ranks_adopt"):
        flags.append("--ranks-adopt")
    # Marker selection in the configuration would otherwise deselect the test.
    flags += ["-m", config.option.markexpr] if "-m" in config.invocation_params.args else []
    return shlex.join(["pytest", target, *flags_for_ids(config), *flags])


class Controller:
    """The plugin that takes over pytest's protocol for marked tests, and runs each as one job."""

    def __init__(self, config: pytest.Config, launch: TorchrunLaunch | None) -> None:
        self.config = config
        self.launch = launch
        self.policy = BackendPolicy(config.getoption("ranks_backend"), config.getoption("ranks_share_gpus"))
        shared = getattr(config, "workerinput", {}).get(SHARED)
        self.shared = shared and Path(shared)
        self.pool = Pool(self.policy, config.stash[STARTUP], launch, self.shared)
        self.given_seed: int | None = config.getoption("ranks_seed")
        self.run_seed = new_run_seed(usable_cores()) if self.given_seed is None else self.given_seed
        self.header: str | None = None
        self.refusal: str | None = None
        # The text of each inline expectation that was rewritten, by file and line.
        self.accepted: dict[tuple[str, int], str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            specs = [spec for spec in map(read_spec, session.items) if spec]
            sizes = [spec.shape.world_size for spec in specs if not spec.simulate]
            if specs and not (sizes or self.launch):
                self.header = "rankwise: simulated ranks, which compare no values"
            elif sizes or self.launch:
                self.header = f"rankwise: {self.pool.describe(sizes or [1], self.config.getoption('ranks_spawn'))}"
            elif not (self.config.getoption("ranks_adopt") and any(map(torch_base_class, session.items))):
                self.pool.close()
        except UsageError as error:
            if not self.shared:
                raise pytest.UsageError(str(error)) from None
            self.refusal = str(error)
        if self.shared:
            send_to_controller(self.shared, self.header, self.refusal)

    def new_seed(self) -> int:
        return new_job_seed(self.run_seed) if self.given_seed is None else self.given_seed

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        passed = terminalreporter.stats.get("passed", ())
        attributes = [getattr(report, "rankwise", {}) for report in passed]
        only_gloo = sum(each.get("backend") == "nccl" and each["collectives_on"] == ["gloo"] for each in attributes)
        if only_gloo:
            terminalreporter.write_line(
                f"rankwise: {only_gloo} of the passed tests had NCCL, but sent only CPU tensors, which go over Gloo"
            )
        spawn_reasons = (getattr(report, _SPAWN_REASON, None) for report in passed)
        for why, count in Counter(filter(None, spawn_reasons)).items():
            terminalreporter.write_line(f"rankwise: {count} passed tests needed new interpreters, which is slow: {why}")

    def pytest_report_collectionfinish(self) -> list[str]:
        return self.header.splitlines() if self.header else []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self.launch and not self.launch.is_leader and not self.config.option.collectonly:
            pytest.exit("the first process has the report", self.pool.follow())
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            self.pool.close()
            if self.launch and self.launch.is_leader and not self.config.option.collectonly:
                sys.stdout.flush()
                self.launch.publish_status(int(session.exitstatus))

    def _runs_on_ranks(self, item: pytest.Item) -> bool:
        if RANK_CONTEXT in self.config.stash or not item.get_closest_marker("ranks"):
            return False
        # Neither an unconditional skip nor `--setup-plan` runs any of the test's code.
        return not item.get_closest_marker("skip") and not self.config.getoption("setupplan")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Keep pytest-timeout's signal from ending pytest. The ranks report that limit when they start the test."""
        return self._runs_on_ranks(item) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not self._runs_on_ranks(item):
            return None
        if not run_with_reruns(item, nextitem, lambda: self._try_once(item, nextitem)):
            item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for report in self._try_once(item, nextitem):
                item.ihook.pytest_runtest_logreport(report=report)
            item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _try_once(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        reports = self._run(item)
        # Fixtures of earlier tests in this process may have been kept for this item's sake.
        teardown = pytest.CallInfo.from_call(lambda: private.tear_down_until(item, nextitem), "teardown")
        if teardown.excinfo and reports[-1].passed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, teardown)
        return reports

    def _run(self, item: pytest.Item) -> list[pytest.TestReport]:
        started = time.time()
        live = live_output(self.config)
        seed = self.new_seed()
        try:
            spec = read_spec(item)
            if self.refusal or not spec:
                raise UsageError(self.refusal or "the ranks marker was added after collection")
            refuse_torch_base_class(item)
            job_result = self._run_job(item, spec, live, seed)
        except UsageError as error:
            return _refused(item, str(error))
        finally:
            if live:
                live.flush()
        self._pass_on_warnings(item, job_result)
        merger = Merger(item, job_result, rerun_command(item, seed), started)
        reports = merger.reports(with_output=self.config.getoption("capture") != "no")
        conflict = self._accept_expectations(job_result)
        main_report = reports[-2]  # The last is that of teardown.
        if conflict and main_report.passed:
            main_report.outcome = "failed"
            main_report.longrepr = conflict
        for report in reports:
            vars(report).update(report_attributes(job_result.logs, merger.rerun, merger.failing_rank))
        return reports

    def _run_job(self, item: pytest.Item, spec: RanksSpec, live: LinePrefixer | None, seed: int) -> JobResult:
        names = tuple(getattr(node, "originalname", node.name) for node in item.listchain())
        worker_input = getattr(self.config, "workerinput", None)
        call_id = item.callspec.id if hasattr(item, "callspec") else None
        nodeid = item.stash.get(COLLECTED_AS, item.nodeid)
        task = RunItem(
            nodeid,
            names,
            call_id,
            spec.shape,
            str(item.path),
            worker_input,
            private.rewritten_module(item.path, self.config),
        )
        folder = private.new_folder(self.config, "ranks")
        run = self.pool.simulate if spec.simulate else self.pool.run
        size: Any = spec.shape if spec.simulate else spec.shape.world_size
        return run(
            task,
            size,
            folder,
            timeout=spec.timeout,
            warm=parts_to_warm(item),
            on_output=live,
            seed=seed,
            spawn=self.config.getoption("ranks_spawn") or spec.spawn,
            imports=import_state_of(item),
        )

    def _pass_on_warnings(self, item: pytest.Item, job_result: JobResult) -> None:
        warned = [
            message.data
            for log in job_result.logs
            for message in log.messages
            if isinstance(message, SerializedWarning)
        ]
        for data in {(w["message_str"], w["filename"], w["lineno"]): w for w in warned}.values():
            from xdist.workermanage import unserialize_warning_message

            try:
                message = unserialize_warning_message(data)
            except (ImportError, AttributeError):  # Its class exists only in the rank.
                message = unserialize_warning_message(data | {"message_module": None, "category_module": None})
            arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _accept_expectations(self, job_result: JobResult) -> str | None:
        """Rewrite each inline expectation once. Returns an error message if the ranks want different texts."""
        wanted: dict[tuple[str, int], dict[int, str]] = {}
        for log in job_result.logs:
            for message in log.messages:
                if isinstance(message, Expectation):
                    wanted.setdefault((message.path, message.line), {})[log.rank] = message.actual
        for (path, line), texts in wanted.items():
            import expecttest

            first = next(iter(texts.values()))
            if len({*texts.values(), self.accepted.get((path, line), first)}) > 1:
                return f"cannot accept the expectation at {path}:{line}: ranks or tests want different texts: {texts}"
            if (path, line) not in self.accepted:
                self.accepted[path, line] = first
                expecttest.assert_expected_inline(first, first + "?", pos=expecttest.PositionInfo(path, line))
        return None


def _refused(item: pytest.Item, why: str) -> list[pytest.TestReport]:
    """The reports of a test that could not be started."""
    return [
        pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "setup"),
        pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"),
    ]
