"""`rankwise report`, `rankwise disabled import` and `rankwise doctor`."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rankwise.ci import summary
from rankwise.ci.comparison import by_cause, compare_runs
from rankwise.ci.disabled import UNMATCHED, read_issues, update_list
from rankwise.cli import options
from rankwise.cli.session import backend_policy, check_writable, write_json
from rankwise.records.errors import UsageError
from rankwise.records.files import write_text
from rankwise.records.results import read_results

_SHOWN = 20


def report(
    results: Annotated[list[Path], Argument(metavar="RESULTS...", help="Shards of a run, or several runs.")],
    against: Annotated[list[Path] | None, Option(metavar="RESULTS", help="Earlier results. Repeatable.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained page.")] = None,
    json: options.Json = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary for a job or a comment.")] = None,
) -> None:
    """Say what changed since earlier results, with failures grouped by cause."""
    for path in (*results, *(against or ())):
        check_writable(html, json, markdown, keep=path)
    current = [read_results(path) for path in results]
    baseline = [read_results(path) for path in against or ()]
    if not any(current + baseline):
        raise UsageError(f"{results[0]} holds no results")
    changes = compare_runs(current, baseline)
    lines = [summary.totals_words(changes)]
    for title, failures in (("newly failing", changes.newly_failing), ("still failing", changes.still_failing)):
        causes = [
            f"{len(group)} × {cause}   ({', '.join(result.test for result in group[:3])}{', ...' if group[3:] else ''})"
            for cause, group in by_cause(failures)
        ]
        lines += _listing(f"{title} ({len(failures)})", causes)
    for title, listed in changes.lists().items():
        lines += _listing(f"{title} ({len(listed)})", listed)
    typer.echo("\n".join(map(_printable, lines)))
    write_json(json, summary.as_json(changes))
    if markdown:
        write_text(markdown, summary.as_markdown(changes))
    if html:
        from rankwise.ci.dashboard import render_dashboard

        write_text(html, render_dashboard([result for file in baseline + current for result in file], changes))
    raise typer.Exit(int(changes.needs_attention))


def _printable(line: str) -> str:
    """The line without control characters, which a test's name or error could send to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in line)


def _listing(title: str, rows: list[str]) -> list[str]:
    more = [f"and {len(rows) - _SHOWN} more"] if len(rows) > _SHOWN else []
    return [f"{title}:", *(f"  {row}" for row in rows[:_SHOWN] + more)] if rows else []


def import_disabled(
    issues: Annotated[Path, Argument(metavar="ISSUES", help="gh's JSON, or one issue's text from a browser.")],
    list_file: Annotated[Path, Option("--list", metavar="FILE", help="The list to update or create.")],
    tests: Annotated[Path | None, Option(metavar="PATH", help="Where the tests are. Default: this project.")] = None,
    repo: Annotated[str, Option(metavar="OWNER/NAME", help="For the link of a pasted issue.")] = "pytorch/pytorch",
) -> None:
    """Add the tests of open DISABLED issues to a list for `pytest --ranks-disabled`; remove closed ones."""
    check_writable(list_file, keep=issues)
    entries, closed, ignored = read_issues(issues, repo)
    for entry in update_list(list_file, entries, closed):
        typer.echo(f"enabled {entry.key}, whose issue is closed {entry.url}".strip())
    for entry in entries:
        typer.echo(f"disabled {entry.key} on {', '.join(entry.platforms) or 'all platforms'} {entry.url}".strip())
    warnings = [f"ignored, since its title disables no test: {title!r}" for title in ignored]
    warnings += [warning for entry in entries for warning in entry.misspellings()]
    warnings += [
        f"{entry.key}: no issue number, so no `Fixes #N` can enable it" for entry in entries if not entry.number
    ]
    for warning in warnings + (_unmatched(list_file, tests) if entries else []):
        typer.echo(f"warning: {warning}", err=True)


def _unmatched(list_file: Path, tests: Path | None) -> list[str]:
    """A warning for each entry that names no test here. It has pytest collect the tests."""
    signs = ("pyproject.toml", "pytest.ini", "conftest.py", "tests", "test_*.py")
    if not tests and not any(any(Path().glob(sign)) for sign in signs):
        return ["the names were not checked, since there are no tests here; use --tests PATH"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "-qq",
        "--color=no",
        f"--ranks-disabled={list_file.absolute()}",
    ]
    collected = subprocess.run([*command, *([str(tests)] if tests else [])], capture_output=True, errors="replace")
    if collected.returncode not in (0, 5):
        return [f"the names were not checked, since collecting the tests failed (status {collected.returncode})"]
    return [line.rpartition("list: ")[2] for line in collected.stdout.splitlines() if line.endswith(UNMATCHED)]


def doctor(ranks_backend: options.RanksBackend = "auto", ranks_share_gpus: options.ShareGpus = False) -> None:
    """Check that this machine has what a compile test needs."""
    from rankwise.ci.doctor import examine

    healthy = True
    for diagnosis in examine(backend_policy(ranks_backend, ranks_share_gpus)):
        typer.echo(f"{'FAIL' if diagnosis.fix else 'ok':<5}{diagnosis.subject}: {diagnosis.found}")
        if diagnosis.fix:
            typer.echo(f"     fix: {diagnosis.fix}")
            healthy = False
    raise typer.Exit(0 if healthy else 2)
