"""`rankwise verify-fix` and `rankwise bisect`."""

import functools
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rankwise.cli import options
from rankwise.cli.session import check_writable, progress_line, write_json
from rankwise.ranks.pool import checked_timeout
from rankwise.records.errors import UsageError
from rankwise.records.files import read_text
from rankwise.revisions import releases, verify
from rankwise.revisions.bisection import Bisection, Revisions
from rankwise.revisions.commits import Commits
from rankwise.revisions.patch import checkout_changes, checkout_top


def verify_fix(
    arguments: Annotated[list[str] | None, Argument(metavar="-- PYTEST_ARGS")] = None,
    patch: Annotated[Path | None, Option(metavar="FILE", help="From git diff, format-patch or a pull request.")] = None,
    checkout: Annotated[Path | None, Option(metavar="DIR", help="Take this working tree's changes instead.")] = None,
    repeat: Annotated[int, Option(metavar="N", min=1, help="Run each side N times, for flaky tests.")] = 1,
    affected: Annotated[bool, Option("--affected", help="Run only the tests that reach a changed line.")] = False,
    only_regressions: Annotated[bool, Option("--only-regressions", help="Exit 0 if nothing broke.")] = False,
    json: options.Json = None,
) -> None:
    """Run tests before and after a patch to torch's Python code, without rebuilding or changing torch."""
    if bool(patch) == bool(checkout):
        raise UsageError("give either --patch FILE or --checkout DIR")
    check_writable(json, keep=patch)
    top = checkout_top(checkout) if checkout else None
    text = checkout_changes(top) if top else read_text(patch or Path())
    if not text.strip():
        raise UsageError(f"{patch or checkout} has no changes")
    with tempfile.TemporaryDirectory(prefix="rankwise-") as work, progress_line() as progress:
        request = verify.Request(text, top, arguments or [], repeat, affected, only_regressions)
        result = verify.Verifier(request, Path(work), progress).run()
    lists = {"fixed": result.fixed, "still_failing": result.still_failing, "broken": result.broken}
    write_json(json, {"schema": 1, **lists, "set_aside": result.set_aside, "unreached": result.unreached})
    typer.echo(result.summary())
    raise typer.Exit(0 if result.verified else 1)


def bisect(
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND")] = None,
    good: Annotated[str, Option(metavar="A", help="A torch release, or with --repo a commit.")] = "",
    bad: Annotated[str, Option(metavar="B", help="A later one, at which the command fails.")] = "",
    repo: Annotated[Path | None, Option(metavar="DIR", help="Bisect this repository's commits.")] = None,
    build: Annotated[str | None, Option(metavar="COMMAND", help="With --repo: a shell command that builds.")] = None,
    packages: Annotated[list[str] | None, Option("--with", metavar="PACKAGE", help="Install this too.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A revision that takes longer is skipped.")] = 3600,
    clear_cache: Annotated[bool, Option("--clear-cache", help="Delete environments and saved progress.")] = False,
    json: options.Json = None,
) -> None:
    """Find the first torch release, or the first commit, at which a command fails."""
    if clear_cache:
        typer.echo(f"clearing: {releases.disk_use()}")
        releases.clear_cache()
        if not command:
            return
    if not (command and good and bad):
        raise UsageError("give --good A --bad B -- COMMAND")
    if (repo and packages) or (build and not repo):
        raise UsageError("--build goes with --repo, and --with without it")
    check_writable(json)
    say = functools.partial(typer.echo, err=True)
    with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        revisions: Revisions = (
            Commits(repo, good, bad, build, work) if repo else releases.Releases(good, bad, packages or [], say)
        )
        bisection = Bisection(revisions, command, checked_timeout(timeout), work, say)
        found = bisection.run(releases.cache_folder() / "bisect")
        lines = [
            f"last good: {revisions.describe(found.last_good)}",
            f"first bad: {revisions.describe(found.first_bad)}",
        ]
        lines += [f"skipped: {revisions.describe(revision)} ({why})" for revision, why in found.skipped.items()]
    if found.undecided:
        lines.append(
            f"the fault may have come with any of the {len(found.undecided)} skipped just before the first bad"
        )
    if not repo:
        lines.append(f"{releases.disk_use()}; `rankwise bisect --clear-cache` deletes them")
    write_json(json, {"schema": 1, **asdict(found)})
    typer.echo("\n".join([*lines, "", found.report]))
    raise typer.Exit(1 if found.undecided else 0)
