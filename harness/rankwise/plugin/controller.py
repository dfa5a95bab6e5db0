"""Runs in the pytest process or an xdist worker: send each `ranks` test to fresh ranks, and report the result."""

import os
import secrets
import shlex
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from rankwise.plugin import private
from rankwise.plugin.in_rank import Expectation, RunItem, Warned
from rankwise.plugin.marker import COLLECTED_AS, MEMBER, RanksSpec, read_spec, refuse_torchs_harness, torchs_base
from rankwise.plugin.merge import Merger
from rankwise.plugin.needs import parts_to_warm
from rankwise.plugin.reruns import run_with_reruns
from rankwise.plugin.seeds import at_import
from rankwise.plugin.workers import SHARED, XdistLeader, leave_for_leader
from rankwise.ranks.ending import Ending, RankLog
from rankwise.ranks.machine import BackendPolicy
from rankwise.ranks.output import LinePrefixer
from rankwise.ranks.pool import Pool
from rankwise.ranks.torchrun import Launch
from rankwise.records.errors import UsageError


def install(config: pytest.Config) -> None:
    launch = Launch.claim()
    distributes = bool(config.getoption("tx", None)) and config.getoption("dist", "no") != "no"
    if launch and distributes:
        raise pytest.UsageError("-n cannot be used under torchrun: the launcher already places the processes")
    if distributes and not hasattr(config, "workerinput"):
        config.pluginmanager.register(XdistLeader(config), "rankwise-xdist")
    if launch and not launch.leads:
        from rankwise.plugin.follower import silence

        silence(config)
    controller = Controller(config, launch)
    config.pluginmanager.register(controller, "rankwise-controller")
    if config.getoption("ranks_adopt"):
        from rankwise.plugin.adopt.adopter import Adopter

        if launch:
            raise pytest.UsageError("--ranks-adopt cannot be used under torchrun: those classes start their own ranks")
        config.pluginmanager.register(Adopter(config, controller), "rankwise-adopter")


def live_output(config: pytest.Config) -> LinePrefixer | None:
    shows_output = config.getoption("capture") in ("no", "tee-sys") or config.getoption("setupshow")
    return LinePrefixer() if shows_output else None


def rank_facts(logs: Sequence[RankLog], rerun: str, failing_rank: int | None) -> dict[str, Any]:
    """For the results file. They are an attribute of a report, which survives the trip from an xdist worker."""
    return {
        "rerun": rerun,
        "torch_paths": sorted({log.torch_path for log in logs if log.torch_path}),
        "backend": logs[0].seat.backend,
        "devices": [log.seat.device for log in logs],
        "failing_rank": failing_rank,
        "collectives_on": sorted({backend for log in logs for backend in log.traffic.backends}),
    }


def rerun_command(item: pytest.Item, seed: int | None = None) -> str:
    config = item.config
    name = item.stash.get(COLLECTED_AS, item.nodeid).partition("::")[2]
    target = f"{os.path.relpath(item.path, config.invocation_params.dir)}::{name}"
    backend = config.getoption("ranks_backend")
    flags = [flag for flag in ("--ranks-share-gpus", "--ranks-spawn", "--ranks-adopt") if config.getoption(flag)]
    if backend != "auto":
        flags.append(f"--ranks-backend={backend}")
    if seed is not None:
        flags.append(f"--ranks-seed={seed}")
    # Marker selection in the configuration would otherwise deselect the test.
    flags += ["-m", config.option.markexpr] if "-m" in config.invocation_params.args else []
    return shlex.join(["pytest", target, *flags])


class Controller:
    def __init__(self, config: pytest.Config, launch: Launch | None) -> None:
        self.config = config
        self.launch = launch
        self.policy = BackendPolicy(config.getoption("ranks_backend"), config.getoption("ranks_share_gpus"))
        self.pool: Pool | None = None
        self.header: str | None = None
        self.refusal: str | None = None
        self.accepted: dict[tuple[str, int], str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        shared = getattr(self.config, "workerinput", {}).get(SHARED)
        try:
            sizes = [spec.shape.world_size for spec in map(read_spec, session.items) if spec]
            adopts = self.config.getoption("ranks_adopt") and any(map(torchs_base, session.items))
            if sizes or self.launch or adopts:
                self.pool = Pool(self.policy, self.launch, shared and Path(shared))
                self.header = f"rankwise: {self.pool.describe(sizes or [1], self.config.getoption('ranks_spawn'))}"
                self.header += _why_some_spawn(session.items)
                if adopts and not sizes:  # Those classes choose their own backend.
                    self.header = None
        except UsageError as error:
            if not shared:
                raise pytest.UsageError(str(error)) from None
            self.refusal = str(error)
        if shared:
            leave_for_leader(Path(shared), self.header, self.refusal)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        facts = [getattr(report, "rankwise", {}) for report in terminalreporter.stats.get("passed", ())]
        if count := sum(fact.get("backend") == "nccl" and fact["collectives_on"] == ["gloo"] for fact in facts):
            terminalreporter.write_line(
                f"rankwise: {count} of the passed tests had NCCL, but sent only CPU tensors, which go over Gloo"
            )

    def pytest_report_collectionfinish(self) -> list[str]:
        return self.header.splitlines() if self.header else []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self.pool and not self.refusal and not self.config.option.collectonly:
            RunItem.collected.update((item.stash.get(COLLECTED_AS, item.nodeid), item) for item in session.items)
            self.pool.open()
            RunItem.collected.clear()
            if self.launch and not self.launch.leads:
                pytest.exit("the first process has the report", self.pool.follow())
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            if self.pool:
                self.pool.close()
            if self.launch and self.launch.leads and not self.config.option.collectonly:
                sys.stdout.flush()
                self.launch.announce(int(session.exitstatus))

    def _runs_on_ranks(self, item: pytest.Item) -> bool:
        if MEMBER in self.config.stash or not item.get_closest_marker("ranks"):
            return False
        # Neither an unconditional skip nor `--setup-plan` runs any of the test's code.
        return not item.get_closest_marker("skip") and not self.config.getoption("setupplan")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The ranks report pytest-timeout's limit when they start on the test. Its signal here would end pytest."""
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
        leftovers = pytest.CallInfo.from_call(lambda: private.tear_down_until(item, nextitem), "teardown")
        if leftovers.excinfo and reports[-1].passed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, leftovers)
        return reports

    def _run(self, item: pytest.Item) -> list[pytest.TestReport]:
        started = time.time()
        live = live_output(self.config)
        given = self.config.getoption("ranks_seed")
        seed = secrets.randbelow(10**9) if given is None else given
        try:
            spec = read_spec(item)
            if self.refusal or not (spec and self.pool):
                raise UsageError(self.refusal or "the ranks marker was added after collection")
            refuse_torchs_harness(item)
            ending = self._start(item, spec, self.pool, live, seed)
        except UsageError as error:
            return _refused(item, str(error))
        finally:
            if live:
                live.flush()
        self._pass_on_warnings(item, ending)
        merger = Merger(item, ending, rerun_command(item, seed), started)
        reports = merger.reports(with_output=self.config.getoption("capture") != "no")
        if (conflict := self._accept_expectations(ending)) and reports[-2].passed:
            reports[-2].outcome, reports[-2].longrepr = "failed", conflict
        for report in reports:
            vars(report)["rankwise"] = rank_facts(ending.logs, merger.rerun, merger.failing_rank)
        return reports

    def _start(self, item: pytest.Item, spec: RanksSpec, pool: Pool, live: LinePrefixer | None, seed: int) -> Ending:
        invocation = self.config.invocation_params
        task = RunItem(
            item.stash.get(COLLECTED_AS, item.nodeid),
            spec.shape,
            str(item.path),
            tuple(map(str, invocation.args)),
            str(invocation.dir),
            str(self.config.rootpath),
        )
        folder = private.new_folder(self.config, "ranks")
        spawn = self.config.getoption("ranks_spawn") or spec.spawn or _spawns_unasked(item)
        size = spec.shape.world_size
        return pool.run(task, size, folder, spec.timeout, parts_to_warm(item), live, seed=seed, spawn=spawn)

    def _pass_on_warnings(self, item: pytest.Item, ending: Ending) -> None:
        warned = [note.data for log in ending.logs for note in log.notes if isinstance(note, Warned)]
        for data in {(w["message_str"], w["filename"], w["lineno"]): w for w in warned}.values():
            from xdist.workermanage import unserialize_warning_message

            try:
                message = unserialize_warning_message(data)
            except (ImportError, AttributeError):  # Its class exists only in the rank.
                message = unserialize_warning_message(data | {"message_module": None, "category_module": None})
            arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _accept_expectations(self, ending: Ending) -> str | None:
        """Rewrite each inline expectation once. Returns a complaint if the ranks want different texts."""
        wanted: dict[tuple[str, int], dict[int, str]] = {}
        for log in ending.logs:
            for note in log.notes:
                if isinstance(note, Expectation):
                    wanted.setdefault((note.path, note.line), {})[log.rank] = note.actual
        for (path, line), texts in wanted.items():
            import expecttest

            first = next(iter(texts.values()))
            if len({*texts.values(), self.accepted.get((path, line), first)}) > 1:
                return f"cannot accept the expectation at {path}:{line}: ranks or tests want different texts: {texts}"
            if (path, line) not in self.accepted:
                self.accepted[path, line] = first
                expecttest.assert_expected_inline(first, first + "?", pos=expecttest.PositionInfo(path, line))
        return None


def _spawns_unasked(item: pytest.Item) -> bool:
    spec = read_spec(item)
    return spec is not None and spec.spawn is None and at_import(item).drew_unseeded


def _why_some_spawn(items: list[pytest.Item]) -> str:
    files = dict.fromkeys(item.path.name for item in items if _spawns_unasked(item))
    return "".join(
        f"\nrankwise: {file} draws unseeded random numbers at import, which forks would share, so its ranks start as"
        " new interpreters; a seed before the draws makes it faster"
        for file in files
    )


def _refused(item: pytest.Item, why: str) -> list[pytest.TestReport]:
    return [
        pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "setup"),
        pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"),
    ]
