"""Write a results file, or continue the run that it ends with."""

import contextlib
import fcntl
import hashlib
import json
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from rankwise.records.errors import UsageError
from rankwise.records.results import ALL_TESTS, EMPTY_SHARD, PLACEHOLDER, Result, RunShard, as_line, each_result
from rankwise.records.runs import group_runs
from rankwise.records.verdict import SIMULATED


class ResultLog:
    """The writer of a results file. With `resume`, it continues the file's last group of runs.

    `selection` is whatever chose the tests, apart from the shard. `earlier` holds the results that a resume keeps.
    """

    def __init__(
        self, path: Path, resume: bool, torch: str, shard: RunShard | None = None, selection: object = ()
    ) -> None:
        stored, last_run = _outline(path) if path.exists() else ([], "")
        self.path = path.absolute()
        self.torch = torch
        self.shard = shard or ALL_TESTS
        self.select(selection)
        # Release 0.1.0 left this beside the results of a run that died before its first result.
        self._old_marker = self.path.with_name(f".{path.name}.started")
        last = group_runs(stored)[-1] if stored and not self._old_marker.exists() else None
        self.earlier: dict[str, Result] = {}
        if last and resume:
            runs = {result.run for result in last.results}
            self.earlier = group_runs(each for each in each_result(path) if each.run in runs)[-1].latest
        self.run = last_run if last and resume else uuid.uuid4().hex[:12]
        self._continues = last is not None and (resume or last.admits(self.shard))
        self.had_results = bool(stored)
        self._placeholder: Result | None = None
        self._begun = False
        with self._locked() as file:
            _repair_last_line(file)
        self.remove_placeholder()

    def select(self, selection: object) -> None:
        """Replace the selection that was given at first."""
        self.selection = hashlib.sha256(repr(selection).encode()).hexdigest()[:12]

    def write_placeholder(self) -> None:
        """Write a line that stands for this run until it has a result, so that no older result passes for its own."""
        if self._placeholder or self._begun:
            return
        message = "this run has given no result: it is still going, or it was stopped"
        self._placeholder = self._labelled(
            Result(PLACEHOLDER, "error", self.torch, self.run, message=message, remaining=1)
        )
        with self._locked() as file:
            _write(file, self._placeholder)

    def remove_placeholder(self) -> None:
        """Undo `write_placeholder`, down to the file that it made."""
        with self._locked() as file:
            self._remove_own_placeholder(file)
            file.flush()
            if not file.seek(0, os.SEEK_END):
                self.path.unlink()  # An xdist worker would take a path that exists for a test's, and move its rootdir.

    def refuse_other_setups(self, backend_for: Callable[[int], str]) -> None:
        """Refuse to resume results from another torch or backend, and leave the file as it was."""
        for result in self.earlier.values():
            if result.torch != self.torch:
                difference = f"torch {result.torch}, and this is {self.torch}"
            elif result.backend not in (None, "", SIMULATED) and result.backend != (
                backend := backend_for(len(result.devices))
            ):
                difference = f"the {result.backend} backend, and this is {backend}"
            else:
                continue
            self.remove_placeholder()
            raise UsageError(f"cannot resume: the results are from {difference}")

    def begin(self) -> None:
        """Start the run. Its placeholder replaces those of the dead runs whose tests it will run."""
        if self._begun:
            return
        self._placeholder = None  # An earlier placeholder may lack the selection. It goes with the others.
        self.write_placeholder()
        self._begun = True
        with self._locked() as file:
            _remove_placeholders(file, self._replaces)
            self._old_marker.unlink(missing_ok=True)

    def _replaces(self, placeholder: Result) -> bool:
        return placeholder != self._placeholder and (
            not self._continues or self.shard in (ALL_TESTS, placeholder.run_shard)
        )

    def append(self, result: Result) -> None:
        with self._locked() as file:
            _write(file, self._labelled(result))
            self._remove_own_placeholder(file)

    def close(self) -> None:
        """End a run that went well. A shard that got no test says so, for `report`."""
        if self._placeholder and self.shard != ALL_TESTS and not any(map(self.shard.holds, self.earlier)):
            self.append(Result(EMPTY_SHARD, "skipped", self.torch, self.run))
        with self._locked() as file:
            self._remove_own_placeholder(file)

    def _labelled(self, result: Result) -> Result:
        return replace(result, shard=str(self.shard), selection=self.selection)

    def _remove_own_placeholder(self, file: BinaryIO) -> None:
        if self._placeholder:
            _remove_placeholders(file, lambda placeholder: placeholder == self._placeholder)
            self._placeholder = None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None


def _outline(path: Path) -> tuple[list[Result], str]:
    """A stand-in for each shard of each run, which is all that groups them, and the run of the file's last line."""
    stand_ins: dict[tuple[str, str | None], Result] = {}
    run = ""
    for result in each_result(path):
        run = result.run
        if (run, result.shard) not in stand_ins:
            stand_ins[run, result.shard] = Result(PLACEHOLDER, "error", result.torch, run, shard=result.shard)
    return list(stand_ins.values()), run


def _write(file: BinaryIO, result: Result) -> None:
    file.write(as_line(result))
    file.flush()
    os.fsync(file.fileno())


def _remove_placeholders(file: BinaryIO, unwanted: Callable[[Result], bool]) -> None:
    """Remove the unwanted placeholders. It rewrites only what follows the first, which is at or near the end."""
    file.seek(0)
    offset = None
    kept = []
    for line in file:
        record = json.loads(line) if PLACEHOLDER.encode() in line else {}
        if record.get("test") == PLACEHOLDER and unwanted(Result.of(record)):
            offset = file.tell() - len(line) if offset is None else offset
        elif offset is not None:
            kept.append(line)
    if offset is not None:
        file.truncate(offset)
        file.writelines(kept)


def _repair_last_line(file: BinaryIO) -> None:
    """End a last line that is whole, and drop one that a kill has torn."""
    file.seek(0)
    (last,) = deque(file, maxlen=1) or [b"\n"]
    if not last.endswith(b"\n"):
        try:
            json.loads(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(file.tell() - len(last))
