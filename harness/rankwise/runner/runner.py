"""Run a case on fresh ranks and return its verdict, whatever happens to them."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rankwise.parity.layout import Layout
from rankwise.ranks.host import this_startup
from rankwise.ranks.job_result import JobResult, RankFailure, RankLog
from rankwise.ranks.machine import BackendPolicy
from rankwise.ranks.pool import MAX_TIMEOUT, Pool
from rankwise.ranks.seeds import DEFAULT_SEED
from rankwise.ranks.torchrun import TorchrunLaunch
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Kind, Verdict
from rankwise.runner.imports import imported_files
from rankwise.runner.source import CaseSource
from rankwise.runner.tasks import (
    MODEL_RAISED,
    Announcement,
    CaseTask,
    Progress,
    ReturnValue,
    Work,
    check_parity,
    fill_defaults,
)

_STAGES = ("reference", "parallel", "compiled")


def second_timeout(seconds: float) -> float:
    """The limit for the second try after a timeout, which tells a hang from a slow machine."""
    return min(3 * seconds, MAX_TIMEOUT)


class VerdictError(Exception):
    """The ranks failed before they returned a value. `verdict` says how."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict


class CaseRunner:
    """Runs functions on a case, each time on fresh ranks, for `check`, `explain` and `sweep`."""

    def __init__(
        self, pool: Pool, timeout: float, progress: Callable[[str], None], announce: Callable[[str], None]
    ) -> None:
        """Both callbacks show a line of text. That of `progress` may be overwritten, and that of `announce` stays."""
        self.pool = pool
        self.timeout = timeout
        self.progress = progress
        self.announce = announce
        # All that the ranks of the last run sent, even if it failed.
        self.messages: list[Any] = []
        self.devices: list[str] = []
        # The digest of each of the user's files that any run has imported, since this was last cleared.
        self.imports: dict[str, str] = {}

    def resolve_recipe(self, source: CaseSource, recipe: Recipe) -> Recipe:
        """Fill in the recipe's defaults. The default mesh depends on the case, which one rank loads to find out."""
        source.precheck()
        Layout.of(recipe)
        if recipe.simulate and not recipe.mesh:
            raise UsageError("--simulate needs the job's mesh, such as --mesh dp=64,tp=8")
        # A download of weights should happen once, not on every rank.
        if recipe.simulate or (recipe.mesh and source.hub_name is None):
            return recipe
        self.progress(f"loading {source.name}")
        try:
            resolved: Recipe = self.call(source, recipe, fill_defaults, ranks=1)
        except VerdictError as failure:
            if failure.verdict.verdict in ("crash", "hang"):  # The check meets it again, and makes it the verdict.
                return replace(recipe, mesh=recipe.shape)
            raise UsageError(f"loading {source.name}: {failure.verdict.message.splitlines()[0]}") from None
        return resolved

    def check(self, source: CaseSource, recipe: Recipe) -> Verdict:
        """Run the parity check. A crash or a hang is a verdict too."""
        try:
            verdict: Verdict = self.call(source, recipe, check_parity)
        except VerdictError as failure:
            return failure.verdict
        return verdict

    def call(self, source: CaseSource, recipe: Recipe, work: Work, ranks: int = 0, timeout: float = 0) -> Any:
        """Call `work` on the recipe's ranks, and return what it returns on the first.

        Past the runner's own timeout they get a second, longer try. A `timeout` that is given here is final.
        """
        job_result = self._run(source, recipe, work, ranks, timeout or self.timeout)
        # Ranks that have issued different collectives will never meet, however long they get.
        if not timeout and _timed_out(job_result) and not job_result.collective_mismatch(finished=False):
            longer = second_timeout(self.timeout)
            self.announce(f"no end after {self.timeout:g} s; trying once more, for {longer:g} s")
            job_result = self._run(source, recipe, work, ranks, longer)
        if failures := job_result.failures:
            raise VerdictError(_verdict_of(failures, job_result, recipe))
        # Of a simulation, the ranks that ran last know most.
        return _returned(job_result.logs[-1 if recipe.simulate else 0])

    def _run(self, source: CaseSource, recipe: Recipe, work: Work, ranks: int, timeout: float) -> JobResult:
        warm = ["compile", "rankwise.parity.api", *source.modules_to_warm()]
        if recipe.backend == "inductor" and not ranks:
            warm.append("inductor")
        with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
            task = CaseTask(source, recipe, work)
            options: dict[str, Any] = {"timeout": timeout, "warm": warm, "on_message": self._show, "disposable": True}
            if recipe.simulate:
                job_result = self.pool.simulate(task, recipe.shape, Path(folder), _has_hung, **options)
            else:
                job_result = self.pool.run(task, ranks or recipe.shape.world_size, Path(folder), **options)
        self.messages = [message for log in job_result.logs for message in log.messages]
        self.devices = [log.config.device for log in job_result.logs]
        self.imports = imported_files(self.messages) | self.imports
        return job_result

    def _show(self, rank: int, message: object) -> None:
        if rank == 0 and isinstance(message, Progress):
            self.progress(f"{message.stage}: {message.where}")
        elif rank == 0 and isinstance(message, Announcement):
            self.announce(message.text)


def _returned(log: RankLog) -> Any:
    return next(message.value for message in log.messages if isinstance(message, ReturnValue))


def _has_hung(simulation: JobResult) -> bool:
    return getattr(_returned(simulation.logs[0]), "verdict", None) == "hang"


def _timed_out(job_result: JobResult) -> bool:
    return bool(job_result.timeout and job_result.failures and job_result.failures[0].kind == "hang")


def _verdict_of(failures: list[RankFailure], job_result: JobResult, recipe: Recipe) -> Verdict:
    cause = failures[0]
    if isinstance(cause.payload, UsageError | InternalError):
        raise cause.payload
    if cause.kind == "raised" and not isinstance(cause.payload, Verdict) and cause.payload != MODEL_RAISED:
        raise InternalError.of(cause.summary, cause.detail)
    others = job_result.secondary_failures(cause)
    if isinstance(cause.payload, Verdict):
        alike = [f.rank for f in failures if f.summary.partition("\n")[0] == cause.summary.partition("\n")[0]]
        detail = "\n".join([cause.payload.detail, *others])
        return replace(cause.payload, ranks=tuple(sorted(alike)), first_rank=cause.rank, detail=detail)
    involved = [log for log in job_result.logs if log.rank == cause.rank or cause.kind == "hang"]
    positions = [next((n for n in reversed(log.messages) if isinstance(n, Progress)), None) for log in involved]
    position = min(filter(None, positions), key=lambda p: _STAGES.index(p.stage), default=Progress("reference", ""))
    kinds: dict[str, Kind] = {"raised": "error", "crash": "crash", "hang": "hang"}
    return Verdict(
        kinds[cause.kind],
        position.stage,
        position.where,
        ranks=job_result.ranks_involved(cause),
        first_rank=None if cause.kind == "hang" else cause.rank,
        message=cause.summary if cause.kind == "hang" else f"rank {cause.rank} {cause.summary}",
        detail="\n".join([cause.detail, *others]),
        recipe=recipe.as_json(),
        torch=version("torch"),
        ranks_backend=job_result.logs[0].config.backend,
        simulated=job_result.logs[-1].config.simulated or None,
    )


@contextlib.contextmanager
def open_pool(policy: BackendPolicy, launch: TorchrunLaunch | None) -> Iterator[Pool]:
    """A pool for a command, whose first parents start at once."""
    pool = Pool(policy, this_startup(), launch)
    pool.start_parents(DEFAULT_SEED, [launch.rank] if launch else range(2))
    try:
        yield pool
    finally:
        pool.close()
