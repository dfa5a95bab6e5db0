"""Run other programs: git, and commands whose processes must not outlive rankwise."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankwise.records.errors import UsageError
from rankwise.system.processes import killing_group_on_exit


def git(folder: Path, *arguments: str, stdin: str = "", check: bool = True) -> subprocess.CompletedProcess[str]:
    # A hook's GIT_DIR would point every command at the user's own repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(folder), *arguments],
            input=stdin,
            env=environment | {"LC_ALL": "C"},
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise UsageError("git is not installed") from None
    if check and done.returncode:
        raise UsageError(f"git {arguments[0]}: {done.stderr.strip().rpartition(chr(10))[2]}")
    return done


def run_logged(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], log: Path, seconds: float | None = None
) -> tuple[int | None, str]:
    """Run a command to its end. Returns its exit status, or None after a timeout, and its output."""
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return 127, f"cannot run {command[0]}: {error.strerror}"
        status = None
        with killing_group_on_exit(process.pid), contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
        process.wait()
    return status, log.read_text(encoding="utf-8", errors="replace")
