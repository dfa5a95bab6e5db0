"""What the subcommands that start ranks share: the pool, the progress line and the files they write."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from rankwise.ranks.machine import BACKEND_CHOICES, BackendPolicy
from rankwise.ranks.pool import checked_timeout
from rankwise.ranks.torchrun import TorchrunLaunch
from rankwise.records.errors import UsageError
from rankwise.records.files import write_text
from rankwise.records.result_log import ResultLog
from rankwise.records.results import RunShard
from rankwise.runner.runner import CaseRunner, open_pool

LAUNCH = TorchrunLaunch.from_environment()
# Under torchrun, only the first process prints and writes files.
IS_LEADER = LAUNCH is None or LAUNCH.is_leader
_errors = Console(stderr=True, soft_wrap=True)


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A function that shows progress: as one changing line on a terminal, or as one line each in a log."""
    if _errors.is_terminal:
        with _errors.status("starting") as status:
            yield lambda text: status.update(Text(text))
    else:
        yield lambda text: typer.echo(f"... {text}", err=True)


def backend_policy(backend: str, share_gpus: bool) -> BackendPolicy:
    if backend not in BACKEND_CHOICES:
        raise UsageError(f"--ranks-backend must be one of {', '.join(BACKEND_CHOICES)}, not {backend!r}")
    return BackendPolicy(backend, share_gpus)


@contextlib.contextmanager
def open_runner(backend: str, share_gpus: bool, timeout: float) -> Iterator[CaseRunner]:
    """A runner for a command. Under torchrun, all processes but the first stay in here, and run ranks for it."""
    seconds = checked_timeout(timeout)
    with open_pool(backend_policy(backend, share_gpus), LAUNCH) as pool:
        if LAUNCH and not LAUNCH.is_leader:
            raise typer.Exit(pool.follow())
        with progress_line() as progress:
            yield CaseRunner(pool, seconds, progress, lambda text: _errors.print(Text(f"... {text}")))


def open_results(path: Path | None, resume: bool, shard: RunShard | None, selection: object) -> ResultLog | None:
    """The log for `--results`, with its placeholder written, so that a case that fails to load leaves no old pass."""
    if path is None:
        return None
    log = ResultLog(path, resume, version("torch"), shard, selection)
    if IS_LEADER:
        log.write_placeholder()
    return log


def check_writable(*paths: Path | None, keep: Path | None = None) -> None:
    """Refuse, before the work starts, outputs that cannot be written or are the input `keep`."""
    for path in filter(None, paths):
        if keep and path.resolve() == keep.resolve():
            raise UsageError(f"cannot write {path}: it is the input")
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise UsageError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")
        if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise UsageError(f"cannot write {path}: permission denied")


def write_json(path: Path | None, data: dict[str, Any]) -> None:
    if path:
        # A second pass turns NaN and Infinity, which JSON lacks, into null.
        strict = json.loads(json.dumps(data), parse_constant=lambda name: None)
        write_text(path, json.dumps(strict, indent=2) + "\n")
