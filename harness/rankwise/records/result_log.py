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
from rankwise.records.results import ALL_TESTS, PLACEHOLDER, Result, RunShard, as_line, read_results
from rankwise.records.runs import passes


class ResultLog:
    """Appends to a results file. With `resume`, it continues the file's last pass over the tests.

    `selection` is whatever chose the tests, apart from the shard.
    """

    def __init__(
        self, path: Path, resume: bool, torch: str, shard: RunShard | None = None, selection: object = ()
    ) -> None:
        stored = read_results(path) if path.exists() else []
        self.path, self.torch, self.shard = path.absolute(), torch, shard or ALL_TESTS
        self.select(selection)
        # Release 0.1.0 left this beside the results of a run that died before its first result.
        self._old_marker = self.path.with_name(f".{path.name}.started")
        last = passes(stored)[-1] if stored and not self._old_marker.exists() else None
        self.earlier = last.latest if last and resume else {}
        self.run = stored[-1].run if last and resume else uuid.uuid4().hex[:12]
        self._continues = last is not None and (resume or last.admits(self.shard))
        self.had_results = bool(stored)
        self._start: Result | None = None
        self._begun = False
        with self._locked() as file:
            _mend_last_line(file)
        self.remove_placeholder()

    def select(self, selection: object) -> None:
        self.selection = hashlib.sha256(repr(selection).encode()).hexdigest()[:12]

    def write_placeholder(self) -> None:
        """Until this run has a result, a line stands in for it, so that nobody takes other results for all there is."""
        if self._start or self._begun:
            return
        message = "this run has given no result: it is still going, or it was stopped"
        self._start = self._own(Result(PLACEHOLDER, "error", self.torch, self.run, message=message, remaining=1))
        with self._locked() as file:
            _write(file, self._start)

    def remove_placeholder(self) -> None:
        """Undo `mark`, down to the file that it made."""
        with self._locked() as file:
            self._withdraw_start(file)
            file.flush()
            if not file.seek(0, os.SEEK_END):
                self.path.unlink()  # An xdist worker would take a path that exists for a test's, and move its rootdir.

    def refuse_other_setups(self, backend_for: Callable[[int], str]) -> None:
        """A resumption that is refused leaves the file as it was."""
        for result in self.earlier.values():
            if result.torch != self.torch:
                difference = f"torch {result.torch}, and this is {self.torch}"
            elif result.backend and result.backend != (backend := backend_for(len(result.devices))):
                difference = f"the {result.backend} backend, and this is {backend}"
            else:
                continue
            self.remove_placeholder()
            raise UsageError(f"cannot resume: the results are from {difference}")

    def begin(self) -> None:
        """The run goes ahead, so its mark takes the place of those of the dead runs that it makes up for."""
        if self._begun:
            return
        self._start = None  # An earlier mark may lack the selection. It goes with the others.
        self.write_placeholder()
        self._begun = True
        with self._locked() as file:
            _remove_starts(file, self._replaces)
            self._old_marker.unlink(missing_ok=True)

    def _replaces(self, start: Result) -> bool:
        return start != self._start and (not self._continues or self.shard in (ALL_TESTS, start.part))

    def append(self, result: Result) -> None:
        with self._locked() as file:
            _write(file, self._own(result))
            self._withdraw_start(file)

    def close(self) -> None:
        """After a run that ended well. A shard that got no test still leaves a file for `report`."""
        with self._locked() as file:
            self._withdraw_start(file)

    def _own(self, result: Result) -> Result:
        return replace(result, shard=str(self.shard), selection=self.selection)

    def _withdraw_start(self, file: BinaryIO) -> None:
        if self._start:
            _remove_starts(file, lambda start: start == self._start)
            self._start = None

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


def _write(file: BinaryIO, result: Result) -> None:
    file.write(as_line(result))
    file.flush()
    os.fsync(file.fileno())


def _remove_starts(file: BinaryIO, unwanted: Callable[[Result], bool]) -> None:
    """Rewrites only what follows the first such line, which is at or near the end."""
    file.seek(0)
    offset, kept = None, []
    for line in file:
        record = json.loads(line) if PLACEHOLDER.encode() in line else {}
        if record.get("test") == PLACEHOLDER and unwanted(Result.of(record)):
            offset = file.tell() - len(line) if offset is None else offset
        elif offset is not None:
            kept.append(line)
    if offset is not None:
        file.truncate(offset)
        file.writelines(kept)


def _mend_last_line(file: BinaryIO) -> None:
    file.seek(0)
    (last,) = deque(file, maxlen=1) or [b"\n"]
    if not last.endswith(b"\n"):
        try:
            json.loads(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(file.tell() - len(last))
