"""`rankwise check`."""

from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli import options
from rankwise.cli.session import check_writable, open_runner, write_json
from rankwise.records.errors import UsageError
from rankwise.records.known_bugs import describe_matches
from rankwise.runner.source import CaseSource


def check(
    case: options.CaseName,
    mesh: options.Mesh = None,
    data_parallel: options.DataParallel = "fsdp2",
    ac: options.Checkpointing = None,
    compile_scope: options.CompileScope = "block",
    dynamic: options.Dynamic = None,
    backend: options.Backend = None,
    dtype: options.Dtype = "float32",
    eval: options.Eval = False,
    steps: options.Steps = 0,
    device: options.DeviceName = None,
    layers: options.Layers = None,
    calls: options.Calls = None,
    ranks_backend: options.RanksBackend = "auto",
    ranks_share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    json: options.Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="With --steps: draw loss and error.")] = None,
) -> None:
    """Check that a model, sharded and compiled, computes what plain eager does."""
    source = CaseSource(case, layers, options.parse_calls(calls))
    recipe = options.make_recipe(mesh, data_parallel, ac, compile_scope, dynamic, backend, dtype, eval, steps, device)
    source.precheck()
    check_writable(json, plot, keep=source.path)
    if plot and not (steps and plot.suffix.lower() in (".png", ".svg", ".pdf")):
        raise UsageError("--plot needs --steps, and a file that ends in .png, .svg or .pdf")
    with open_runner(ranks_backend, ranks_share_gpus, timeout) as runner:
        recipe = runner.settle(source, recipe)
        verdict = runner.check(source, recipe)
    write_json(json, verdict.as_json() | {"first_bad_backend": None, "culprit": None})
    if verdict.verdict in ("hang", "crash"):
        typer.echo(verdict.detail)
    typer.echo(str(verdict))
    if plot:
        from rankwise.cli.plot import draw_steps

        draw_steps(verdict, plot)
    if not verdict.passed:
        for line in describe_matches(verdict):
            typer.echo(line)
        typer.echo(f"next: {source.command('explain', recipe)}")
        raise typer.Exit(1)
    if not (recipe.steps or recipe.eval):
        typer.echo(f"next: {source.command('check', recipe)} --steps 5")
