"""`rankwise explain`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli import options
from rankwise.cli.session import check_writable, open_runner, write_json
from rankwise.diagnose.explain import Explainer
from rankwise.diagnose.explanation import Explanation
from rankwise.diagnose.trials import CheckConfig, OutOfBudget, Trials
from rankwise.internals.caches import compile_caches_in
from rankwise.records.errors import UsageError
from rankwise.records.files import write_text
from rankwise.records.recipe import Recipe
from rankwise.runner.source import CaseSource


@options.takes_recipe
def explain(
    case: options.CaseName,
    recipe: Recipe,
    layers: options.Layers = None,
    calls: options.Calls = None,
    shapes: options.Shapes = None,
    ranks_backend: options.RanksBackend = "auto",
    ranks_share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    json: options.Json = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="Then stop, and say what is known.")] = 1800,
    repro: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a script that needs only torch.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a bug report in Markdown.")] = None,
) -> None:
    """Find the ingredient, the backend, the compiler part and the module behind a failed check."""
    source = CaseSource(case, layers, options.parse_calls(calls), options.parse_shapes(shapes))
    source.precheck()
    check_writable(json, repro, report, keep=source.path)
    if not budget > 0:
        raise UsageError(f"--budget must be above 0 seconds, not {budget:g}")
    with _own_caches(), open_runner(ranks_backend, ranks_share_gpus, timeout) as runner:
        trials = Trials(runner, budget)
        config = CheckConfig(source, runner.resolve_recipe(source, recipe))
        try:
            found = Explanation(config, trials.first(config), config)
        except OutOfBudget:
            raise UsageError(f"the budget of {budget:g} s ran out during the first run; raise --budget") from None
        # An oversized verdict already says what its peak consists of.
        if found.verdict.verdict not in ("pass", "oversized"):
            # A healthy trial must pass, however much memory it takes.
            found.original = found.smallest = config.with_recipe(max_memory=None)
            _investigate(trials, found, repro)
        found.trials = trials.count
    write_json(json, found.as_json())
    if report:
        write_text(report, found.as_markdown())
    typer.echo(str(found))
    raise typer.Exit(0 if found.verdict.passed else 1)


def _investigate(trials: Trials, found: Explanation, repro: Path | None) -> None:
    explainer = Explainer(trials, found)
    try:
        explainer.run()
        if repro and explainer.reproduce():
            write_text(repro, found.reproducer or "")
            found.reproducer_note = f"{repro} (it ran without rankwise, and showed the fault)"
    except OutOfBudget:
        found.stopped = "the budget ran out"
    except KeyboardInterrupt:
        found.stopped = "interrupted"


@contextlib.contextmanager
def _own_caches() -> Iterator[None]:
    """Use temporary compile caches. Kernels from a compiler with parts switched off must not reach the user's."""
    with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
        os.environ.update(compile_caches_in(Path(folder)))
        yield
