"""`rankwise audit`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rankwise.cli import options
from rankwise.cli.session import check_writable, progress_line, write_json
from rankwise.ranks.pool import checked_timeout
from rankwise.records.errors import UsageError
from rankwise.records.recipe import MAX_STEPS


def audit(
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND")] = None,
    against: Annotated[str | None, Option(metavar="COMMAND", help="The same training, in one process.")] = None,
    steps: Annotated[int, Option(metavar="N", min=1, max=MAX_STEPS, help="Stop after N optimizer steps.")] = 3,
    ignore: Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave out such tensors. Repeatable.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="After this long, one run is a hang.")] = 600,
    json: options.Json = None,
) -> None:
    """Check a training script as it is, by running its first steps several times."""
    from rankwise.audit.launch import refuse_several_nodes

    try:
        reference = None if against is None else shlex.split(against)
    except ValueError as error:
        raise UsageError(f"--against is not a command: {error}") from None
    if not command or reference == []:
        raise UsageError("give the command that trains, as in: rankwise audit -- torchrun --nproc-per-node 2 train.py")
    for each in (command, reference or []):
        refuse_several_nodes(each)
    check_writable(json)
    seconds = checked_timeout(timeout)
    from rankwise.audit.auditor import Auditor

    with tempfile.TemporaryDirectory(prefix="rankwise-") as folder, progress_line() as progress:
        auditor = Auditor(command, reference, steps, ignore or (), seconds, Path(folder), progress)
        verdict = auditor.audit()
    write_json(json, verdict.as_json() | {"first_bad_backend": None, "culprit": None, "runs": auditor.runs})
    if verdict.detail:
        typer.echo(verdict.detail)
    typer.echo(str(verdict))
    raise typer.Exit(0 if verdict.passed else 1)
