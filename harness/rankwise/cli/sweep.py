"""`rankwise sweep`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from rankwise.cli import options
from rankwise.cli.session import open_results, open_runner
from rankwise.parity.layout import Layout
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.records.results import Result, RunShard
from rankwise.records.usage import parse_size
from rankwise.runner.source import CaseSource
from rankwise.runner.sweep import Cell, Timing, make_cells, run_cell, still_holds

Many = list[str] | None


@options.takes_recipe_axes
def sweep(
    cases: Annotated[list[str], Argument(metavar="CASE...", help="Case files, hf:NAME, or builtin:NAME.")],
    axes: dict[str, list[Any] | None],
    train: Annotated[bool, Option("--train", help="Training mode: the default, unless --eval is given.")] = False,
    eval: Annotated[bool, Option("--eval", help="Evaluation mode. With --train, both.")] = False,
    simulate: Annotated[bool, Option("--simulate", help="Simulate each cell's mesh. No values are compared.")] = False,
    layers: options.Layers = None,
    shapes: options.Shapes = None,
    filter: Annotated[Many, Option(metavar="REGEX", help="Keep the cells whose name matches.")] = None,
    exclude: Annotated[Many, Option(metavar="REGEX", help="Drop the cells whose name matches.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run this machine's part of the cells.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the cells.")] = False,
    results: Annotated[Path | None, Option(metavar="FILE", help="Append one JSON line per cell.")] = None,
    resume: Annotated[bool, Option("--resume", help="Run only the cells with no result, or a stale one.")] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Resume, and run failed cells again.")] = False,
    repeat: Annotated[int, Option(metavar="N", min=0, help="Time each passing cell in N runs.")] = 0,
    iterations_per_run: Annotated[int, Option(metavar="M", min=1, help="Steps in each timed run.")] = 10,
    ranks_backend: options.RanksBackend = "auto",
    ranks_share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
) -> None:
    """Check many cases under many recipes. Each recipe flag may be repeated."""
    sizes = options.parse_shapes(shapes)
    sources = [CaseSource(name, layers, (), sizes) if name.startswith("hf:") else CaseSource(name) for name in cases]
    if simulate and (repeat or not axes["mesh"]):
        raise UsageError("--simulate needs --mesh, and cannot be timed with --repeat")
    given = {
        "backend": axes["backend"],
        "eval": [mode for mode, asked in ((False, train), (True, eval)) if asked],
        **axes,
    }
    given["mesh"] = [MeshShape.parse(text) for text in axes["mesh"] or ()]
    given["max_memory"] = [parse_size(text, "max_memory") for text in axes["max_memory"] or ()]
    given["ignore"] = [tuple(axes["ignore"] or ())]  # All patterns hold for every cell.
    given["simulate"] = [simulate]
    choices = {name: values or [None] for name, values in given.items()}
    for name, values in choices.items():
        for value in values:
            # Refused before any cell runs. Not so a backend, which a case may register.
            Layout.of(Recipe.of(**{"simulate": simulate, name: value}))
    part = None if shard is None else RunShard.parse(shard)
    selected = _select(make_cells(sources, choices), filter, exclude)
    cells = [cell for cell in selected if not part or part.holds(cell.name)]
    if (resume or retry_failed) and not results:
        raise UsageError("--resume and --retry-failed need --results FILE")
    if dry_run:
        for source in sources:
            source.precheck()
        typer.echo("\n".join(cell.name for cell in cells))
        return

    names = [cell.name for cell in selected]
    log = open_results(results, resume or retry_failed, part, names)
    earlier = log.earlier if log else {}
    for source in sources:
        source.precheck()
    timing = Timing(repeat, iterations_per_run) if repeat else None

    def has_valid_result(cell: Cell) -> bool:
        result = earlier.get(cell.name)
        if result is None or (result.failed and retry_failed):
            return False
        return still_holds(result, cell, timing)

    pending = {cell.name for cell in cells if not has_valid_result(cell)}
    outcomes = []
    with open_runner(ranks_backend, ranks_share_gpus, timeout) as runner:
        if log:
            log.refuse_other_setups(lambda size: runner.pool.backend_for(size)[0])
            log.begin()
        show = runner.progress
        runner.progress = lambda text: None
        for number, cell in enumerate(cells, 1):
            if cell.name in pending:
                pending.remove(cell.name)
                show(f"cell {number} of {len(cells)}: {cell.name}")
                result = run_cell(runner, cell, timing, log.run if log else "")
                if log:
                    log.append(replace(result, remaining=len(pending)))
            else:
                result = earlier[cell.name]
            outcomes.append(result.outcome)
            print(_line(result) + ("   (earlier result)" if result is earlier.get(cell.name) else ""), flush=True)
    if log:
        log.close()
    typer.echo(f"{outcomes.count('passed')} of {len(outcomes)} cells passed")
    if "failed" in outcomes:
        raise typer.Exit(1)
    if "error" in outcomes:
        raise typer.Exit(2)


def _select(cells: list[Cell], keep: Many, drop: Many) -> list[Cell]:
    def matches(patterns: Many, cell: Cell) -> bool:
        return any(re.search(pattern, cell.name) for pattern in patterns or ())

    try:
        cells = [cell for cell in cells if (not keep or matches(keep, cell)) and not matches(drop, cell)]
    except re.error as error:
        raise UsageError(f"bad regular expression {error.pattern!r}: {error.msg}") from None
    if not cells:
        raise UsageError("--filter and --exclude leave no cell")
    return cells


def _line(result: Result) -> str:
    details = result.details or {"verdict": "refused"}
    line = f"{details['verdict']:<10} {result.test}"
    if result.failed:
        return f"{line}   {result.signature if result.details else result.message}"
    if timing := details.get("timing"):
        compiled, eager = (
            f"{1e3 * timing[f'{name}_step_seconds']:.2f} ms (spread {1e3 * timing[f'{name}_step_spread']:.2f})"
            for name in ("compiled", "eager")
        )
        line += f"\n{'':<11}compile {timing['compile_seconds']:.1f} s, step {compiled}, eager {eager},"
        line += f" speed-up {timing['speedup']:.2f}×, peak {timing['peak_memory_bytes'] / 2**20:.0f} MiB"
        if eager_peak := timing.get("eager_peak_memory_bytes"):
            line += f" (eager {eager_peak / 2**20:.0f})"
    return line
