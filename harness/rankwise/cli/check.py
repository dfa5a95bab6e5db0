"""`rankwise check`."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli import options
from rankwise.cli.session import check_writable, open_runner, write_json
from rankwise.internals.allocator import use_huge_pages
from rankwise.records.errors import UsageError
from rankwise.records.known_bugs import describe_matches
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.runner.source import CaseSource


@options.takes_recipe
def check(
    case: options.CaseName,
    recipe: Recipe,
    layers: options.Layers = None,
    calls: options.Calls = None,
    shapes: options.Shapes = None,
    ranks_backend: options.RanksBackend = "auto",
    ranks_share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    json: options.Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="With --steps: draw loss and error.")] = None,
) -> None:
    """Check that a model, sharded and compiled, computes what plain eager does."""
    source = CaseSource(case, layers, options.parse_calls(calls), options.parse_shapes(shapes))
    source.precheck()
    check_writable(json, plot, keep=source.path)
    if plot and not (recipe.steps and plot.suffix.lower() in (".png", ".svg", ".pdf")):
        raise UsageError("--plot needs --steps, and a file that ends in .png, .svg or .pdf")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib, or install rankwise with its extra `plot`")
    if plot and recipe.simulate:
        raise UsageError("--plot draws losses and errors, and a simulation has none")
    if not recipe.simulate:
        use_huge_pages()
    with open_runner(ranks_backend, ranks_share_gpus, timeout) as runner:
        recipe = runner.resolve_recipe(source, recipe)
        verdict = runner.check(source, recipe)
    write_json(json, verdict.as_json() | {"first_bad_backend": None, "culprit": None})
    if verdict.verdict in ("hang", "crash") and verdict.detail:
        typer.echo(verdict.detail)
    typer.echo(str(verdict))
    if plot:
        from rankwise.cli.plot import draw_steps

        draw_steps(verdict, plot)
    if verdict.verdict not in ("pass", "oversized"):
        for line in describe_matches(verdict):
            typer.echo(line)
        typer.echo(f"next: {source.command('explain', recipe)}")
    if recipe.simulate:
        typer.echo(f"to compare values: {_real_check(source, recipe)}")
    elif verdict.passed and not (recipe.steps or recipe.eval):
        typer.echo(f"next: {source.command('check', recipe)} --steps 5")
    raise typer.Exit(0 if verdict.passed else 1)


def _real_check(source: CaseSource, recipe: Recipe) -> str:
    """The command that checks a simulated recipe on two real ranks of each axis."""
    mesh = MeshShape.of({name: min(size, 2) for name, size in recipe.shape.axes})
    small = replace(source, layers=source.layers or 1, shapes=()) if source.hub_name else source
    return small.command("check", replace(recipe, mesh=mesh, simulate=False, max_memory=None))
