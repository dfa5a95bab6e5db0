"""Run cases under many recipes, each cell on fresh ranks."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rankwise.ranks.member import Member
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.results import Result
from rankwise.records.signature import signature, verdict_signature
from rankwise.runner.runner import Failed, Runner
from rankwise.runner.source import CaseSource

if TYPE_CHECKING:
    from rankwise.parity.case import Case

MAX_CELLS = 100_000


@dataclass(frozen=True)
class Cell:
    source: CaseSource
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        """It depends on this cell alone, so that results of different sweeps compare."""
        options = dict(self.options)
        defaults = Recipe.of(device=options["device"], backend=options["backend"])
        mode = "eval" if options.pop("eval") else "train"
        backend = options.pop("backend") or defaults.backend or "lazy"
        mesh = options.pop("mesh")
        rest = [f"{name}={value}" for name, value in options.items() if value not in (None, getattr(defaults, name))]
        layers = [f"layers={self.source.layers}"] * bool(self.source.layers)
        return f"{self.source.name}::{'-'.join([str(backend), mode, *[str(mesh)] * bool(mesh), *rest, *layers])}"


def make_cells(sources: Sequence[CaseSource], axes: Mapping[str, Sequence[Any]]) -> list[Cell]:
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
    repeat: int
    iterations: int

    def __call__(self, case: "Case", recipe: Recipe, member: Member) -> Any:
        from rankwise.parity.timing import measure_speed

        return measure_speed(case, recipe, member.device, self.repeat, self.iterations)


def run_cell(runner: Runner, cell: Cell, timing: Timing | None, run: str) -> Result:
    started, torch = time.monotonic(), version("torch")
    try:
        options = dict(cell.options)
        recipe = runner.settle(
            cell.source, Recipe.of(**options | {"steps": 0 if options["eval"] else options["steps"]})
        )
        verdict, speed = runner.check(cell.source, recipe), None
        if timing and verdict.passed:
            runner.progress("timing")
            try:
                speed = runner.ask(cell.source, recipe, timing)
            except Failed as failure:
                verdict = failure.verdict
    except UsageError as error:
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
        rerun=cell.source.command("check", recipe),
        details={"verdict": verdict.verdict, "stage": verdict.stage, "timing": speed},
    )
