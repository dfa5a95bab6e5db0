"""`rankwise audit`."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from typer import Argument, Option

from rankwise.audit.causes import Cause
from rankwise.audit.limits import DEFAULT_STEPS
from rankwise.audit.options import AuditOptions, CheckName
from rankwise.cli import options
from rankwise.cli.session import check_writable, progress_line, write_json
from rankwise.ranks.pool import checked_timeout
from rankwise.records.errors import UsageError
from rankwise.records.recipe import MAX_STEPS
from rankwise.sandbox.remote import refuse_remote_start

_Named = TypeVar("_Named")
_CHECKS = {name.value: name for name in CheckName}
_CAUSES = {cause.name.lower(): cause for cause in Cause}
_REQUIRE_HELP = "Give no pass if this check does not apply. Repeatable."
_ACCEPT_HELP = "Make a mismatch with this cause a warning. Repeatable."
_STEPS_HELP = f"Take N optimizer steps, in whole epochs. By default up to {DEFAULT_STEPS}, with long epochs cut short."
_NETWORK_HELP = "Let the script reach any service. Its uploads and deletions are then real, once for each run."


def audit(
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND")] = None,
    against: Annotated[str | None, Option(metavar="COMMAND", help="The same training, as in one process.")] = None,
    resume_with: Annotated[str | None, Option(metavar="COMMAND", help="The command that resumes from a save.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, max=MAX_STEPS, help=_STEPS_HELP)] = None,
    skip: Annotated[list[str] | None, Option(metavar="CHECK", help="Leave out this check. Repeatable.")] = None,
    require: Annotated[list[str] | None, Option(metavar="CHECK", help=_REQUIRE_HELP)] = None,
    accept: Annotated[list[str] | None, Option(metavar="CAUSE", help=_ACCEPT_HELP)] = None,
    ignore: Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave out such tensors. Repeatable.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="So long without progress is a hang.")] = 600,
    keep: Annotated[Path | None, Option(metavar="DIR", help="Keep the runs' records and logs in a new folder.")] = None,
    allow_network: Annotated[bool, Option("--allow-network", help=_NETWORK_HELP)] = False,
    json: options.Json = None,
) -> None:
    """Check a training script as it is, by running its first steps several times."""
    if not command:
        raise UsageError("give the command that trains, as in: rankwise audit -- torchrun --nproc-per-node 2 train.py")
    asked = AuditOptions(
        _allowed(command),
        _parsed("--against", against),
        _parsed("--resume-with", resume_with),
        steps,
        _named("--skip", skip, "check", _CHECKS),
        _named("--require", require, "check", _CHECKS),
        _named("--accept", accept, "cause", _CAUSES),
        tuple(ignore or ()),
        checked_timeout(timeout),
        keep,
    )
    if both := asked.skip & asked.require:
        raise UsageError(f"{min(both)} is both skipped and required")
    check_writable(json)
    _check_new_folder(keep)
    from rankwise.audit.launch.launcher import open_launcher

    with (
        open_launcher(_tell, allow_network) as launcher,
        progress_line() as progress,
    ):
        from rankwise.audit import api

        try:
            verdict = api.audit(asked, launcher, progress, _tell)
        finally:
            if keep:
                _keep_records(launcher.records, keep)
    write_json(json, verdict.as_json())
    if verdict.detail:
        typer.echo(verdict.detail)
    typer.echo(str(verdict))
    if verdict.verdict == "incomplete":
        raise UsageError(verdict.message)
    raise typer.Exit(verdict.status)


def _allowed(command: list[str]) -> tuple[str, ...]:
    refuse_remote_start(command[0])
    if match := re.search(r"(?:^| )--(?:nnodes|num[-_]machines)[ =](?:\d+:)?(?!1\b)(\d+)", " ".join(command)):
        raise UsageError(f"audit works on one node, and this launch is for {match[1]}")
    return tuple(command)


def _parsed(option: str, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} is not a command: {error}") from None
    if not words:
        raise UsageError(f"{option} is empty; give it a command, as in: {option} 'python train.py'")
    return _allowed(words)


def _named(option: str, names: list[str] | None, kind: str, known: Mapping[str, _Named]) -> frozenset[_Named]:
    for name in names or ():
        if name not in known:
            raise UsageError(f"{option} {name!r} is no {kind}; there are {', '.join(known)}")
    return frozenset(known[name] for name in names or ())


def _tell(text: str) -> None:
    print(f"rankwise: {text}", file=sys.stderr, flush=True)


def _check_new_folder(folder: Path | None) -> None:
    if folder is None:
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--keep {folder} exists already; give a new or an empty folder")
    check_writable(folder / "run1" if folder.exists() else folder)


def _keep_records(records: Path, folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
        for run in records.glob("*"):
            shutil.move(run, folder)
    except OSError as error:
        raise UsageError(f"cannot keep the records in {folder}: {error.strerror or error}") from None
