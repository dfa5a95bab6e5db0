"""`rankwise audit`."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from rankwise.audit.launch.refusals import refuse_remote_start, refuse_several_nodes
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
    try:
        reference = None if against is None else shlex.split(against)
    except ValueError as error:
        raise UsageError(f"--against is not a command: {error}") from None
    if not command or reference == []:
        raise UsageError("give the command that trains, as in: rankwise audit -- torchrun --nproc-per-node 2 train.py")
    for each in filter(None, (command, reference)):
        refuse_remote_start(each[0])
        refuse_several_nodes(each)
    check_writable(json)
    seconds = checked_timeout(timeout)
    from rankwise.audit.launch.launcher import open_launcher

    with open_launcher(lambda text: typer.echo(f"rankwise: {text}", err=True)) as launcher, progress_line() as progress:
        from rankwise.audit.auditor import Auditor

        auditor = Auditor(command, reference, steps, ignore or (), seconds, launcher, progress)
        verdict = auditor.audit()
    more = {"first_bad_backend": None, "culprit": None, "runs": auditor.runs, "files": sorted(launcher.files)}
    write_json(json, verdict.as_json() | more)
    if verdict.detail:
        typer.echo(verdict.detail)
    typer.echo(str(verdict))
    raise typer.Exit(0 if verdict.passed else 1)
