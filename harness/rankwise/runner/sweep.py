"""Run cases under many recipes, each cell on fresh ranks."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rankwise.internals.caches import compile_caches_in
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.results import Result
from rankwise.records.signature import signature, verdict_signature
from rankwise.records.verdict import Verdict
from rankwise.runner.runner import CaseRunner, VerdictError
from rankwise.runner.source import CaseSource
from rankwise.runner.tasks import Progress

if TYPE_CHECKING:
    from rankwise.parity.case import Case

MAX_CELLS = 100_000


@dataclass(frozen=True)
class Cell:
    """One case under one choice of recipe options."""

    source: CaseSource
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        """The cell's name in results. It depends on this cell alone, so that results of different sweeps compare."""
        options = dict(self.options)
        defaults = Recipe.of(device=options["device"], backend=options["backend"])
        if defaults.backend:  # Unless the backend, or having none, says which device it is, the name must.
            defaults = replace(defaults, device=Recipe.of(backend=defaults.backend).device)
        mode = "eval" if options.pop("eval") else "train"
        backend = options.pop("backend") or defaults.backend or "lazy"
        mesh = options.pop("mesh")
        changed = {name: value for name, value in options.items() if value not in (None, getattr(defaults, name))}
        rest = [f"{name}={','.join(value) if isinstance(value, tuple) else value}" for name, value in changed.items()]
        if self.source.layers:
            rest.append(f"layers={self.source.layers}")
        if self.source.shapes:
            rest.append(f"shapes={self.source.shapes_text}")
        return f"{self.source.name}::{'-'.join(map(str, filter(None, [backend, mode, mesh, *rest])))}"


def make_cells(sources: Sequence[CaseSource], axes: Mapping[str, Sequence[Any]]) -> list[Cell]:
    """Each case under each combination of the axes' values."""
    combinations = itertools.product(sources, *axes.values())
    cells = [
        Cell(source, tuple(zip(axes, values, strict=True)))
        for source, *values in itertools.islice(combinations, MAX_CELLS + 1)
    ]
    if len(cells) > MAX_CELLS:
        raise UsageError(f"the sweep has more than {MAX_CELLS} cells, the limit")
    return list({cell.name: cell for cell in cells}.values())


@dataclass(frozen=True)
class Timing:
    """How a passing cell is timed."""

    repeat: int
    iterations_per_run: int

    def measure(self, runner: CaseRunner, source: CaseSource, recipe: Recipe, verdict: Verdict) -> dict[str, float]:
        """Time eager and compiled, each on ranks of its own, so that neither's memory counts for the other."""
        side = partial(self._side, "checkpointed" in verdict.proof.by_case)
        eager, compiled = (runner.call(source, recipe, partial(side, compiles)) for compiles in (False, True))
        return asdict(self) | {
            "eager_step_seconds": eager.step_seconds,
            "eager_step_spread": eager.step_spread,
            "eager_peak_memory_bytes": eager.peak_bytes,
            "compiled_step_seconds": compiled.step_seconds,
            "compiled_step_spread": compiled.step_spread,
            "peak_memory_bytes": compiled.peak_bytes,
            "compile_seconds": compiled.start_up_seconds,
            "speedup": eager.step_seconds / compiled.step_seconds,
        }

    def _side(self, case_recomputes: bool, compiles: bool, case: "Case", recipe: Recipe, context: RankContext) -> Any:
        from rankwise.parity.timing import measure_speed

        context.send(Progress("compiled" if compiles else "parallel", "while timing"))
        # The check has just built these very kernels, which would leave them out of the compile time.
        os.environ.update(compile_caches_in(context.shared_folder))
        return measure_speed(
            case, recipe, context.device, compiles, self.repeat, self.iterations_per_run, case_recomputes
        )


def still_holds(earlier: Result, cell: Cell, timing: Timing | None) -> bool:
    """Whether an earlier result is about the case as it is now, and a pass has the timings that are asked for."""
    details = earlier.details or {}
    # A cell that was refused has no details, and nothing says which file was to blame.
    if earlier.outcome == "error" or not cell.source.is_unchanged_since(details):
        return False
    if earlier.failed:
        return True
    if timing is None:
        return True
    stored = details.get("timing")
    if not stored:
        return False
    # Release 0.1.0 did not store how it timed.
    return all(stored.get(name, value) == value for name, value in asdict(timing).items())


def run_cell(runner: CaseRunner, cell: Cell, timing: Timing | None, run: str) -> Result:
    """Check a cell, and time it if it passes. `run` is the id of the run in the results file."""
    started = time.monotonic()
    torch = version("torch")
    runner.imports = {}
    try:
        options = dict(cell.options)
        digest = cell.source.digest()
        if options["eval"]:
            options["steps"] = 0
        recipe = runner.resolve_recipe(cell.source, Recipe.of(**options))
        verdict = runner.check(cell.source, recipe)
        speed = None
        rerun = cell.source.command("check", recipe)
        if timing and verdict.passed:
            try:
                speed = timing.measure(runner, cell.source, recipe, verdict)
            except VerdictError as failure:
                verdict = failure.verdict
                flags = f"--repeat {timing.repeat} --iterations-per-run {timing.iterations_per_run}"
                rerun = f"{cell.source.command('sweep', recipe)} {flags}"
    except (UsageError, InternalError) as error:
        return Result(cell.name, "error", torch, run, signature=signature(str(error)), message=str(error))
    return Result(
        cell.name,
        "passed" if verdict.passed else "failed",
        torch,
        run,
        seconds=round(time.monotonic() - started, 3),
        signature=None if verdict.passed else verdict_signature(verdict),
        message=str(verdict),
        failing_rank=next(iter(verdict.ranks), None) if verdict.first_rank is None else verdict.first_rank,
        backend=verdict.ranks_backend,
        devices=runner.devices,
        rerun=rerun,
        usage=verdict.stored_usage(),
        details={
            "verdict": verdict.verdict,
            "stage": verdict.stage,
            "timing": speed,
            "case_sha256": digest,
            "imports": runner.imports,
        },
    )
