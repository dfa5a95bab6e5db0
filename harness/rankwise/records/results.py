"""The results file: one JSON line for each test or sweep cell, appended as it ends."""

import codecs
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rankwise.records.errors import UsageError

SCHEMA = 1
OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed")
MAX_MESSAGE = 4000


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, slots=True)
class Result:
    test: str
    outcome: str
    torch: str
    run: str
    at: str = field(default_factory=now)
    seconds: float = 0.0
    signature: str | None = None
    message: str = ""
    failing_rank: int | None = None
    backend: str | None = None
    devices: list[str] = field(default_factory=list)
    # The folders that torch was imported from, on any rank.
    torch_paths: list[str] = field(default_factory=list)
    disabled: bool = False
    rerun: str = ""
    # From a sweep: the verdict and the timings.
    details: dict[str, Any] | None = None
    # How many tests the run still had before it. Above 0 in a run's last result, the run was cut short.
    remaining: int = 0

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")


_FIELDS = tuple(item.name for item in fields(Result))


def read_results(path: Path) -> list[Result]:
    """A last line that a kill has torn is left out. Any other damage is an error."""
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    results = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                results.append(_parse(line, f"{path}, line {number}"))
        except ValueError:
            if number < len(lines) or not line.startswith(b"{"):
                raise UsageError(f"{path}, line {number}: not a rankwise result") from None
    return results


def _parse(line: bytes, where: str) -> Result:
    data = json.loads(line)
    if isinstance(data, dict) and isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise UsageError(f"{where}: written by a newer rankwise (schema {data['schema']})")
    texts = ("test", "torch", "run", "at")
    if (
        not isinstance(data, dict)
        or data.get("outcome") not in OUTCOMES
        or any(type(data.get(n)) is not str for n in texts)
    ):
        raise UsageError(f"{where}: not a rankwise result")
    return Result(**{name: data[name] for name in _FIELDS if name in data})


def _unfinished_pass(stored: list[Result]) -> dict[str, Result]:
    """The last run's results, and those of the runs before it that took other tests, such as other shards."""
    runs: dict[str, dict[str, Result]] = {}
    for result in reversed(stored):
        runs.setdefault(result.run, {}).setdefault(result.test, result)
    taken: dict[str, Result] = {}
    for results in runs.values():
        if not taken.keys().isdisjoint(results):
            break
        taken |= results
    return dict(reversed(taken.items()))


class ResultLog:
    """Appends to a results file. With `resume`, it continues the file's last run."""

    def __init__(self, path: Path, resume: bool) -> None:
        stored = read_results(path) if path.exists() else []
        self.path = path.absolute()
        # Until a run has a result, only this shows that the file's last run is not the one to resume.
        self._started = self.path.with_name(f".{path.name}.started")
        continues = resume and stored and not self._started.exists()
        self.earlier = _unfinished_pass(stored) if continues else {}
        self.run = stored[-1].run if continues else uuid.uuid4().hex[:12]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._mend_last_line()
            if not self.path.stat().st_size:
                self.path.unlink()  # An xdist worker would take a path that exists for a test's, and move its rootdir.
            elif not continues:
                self._started.touch()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def _mend_last_line(self) -> None:
        with self.path.open("a+b") as file:
            file.seek(0)
            whole, newline, rest = file.read().rpartition(b"\n")
            if rest:
                try:
                    json.loads(rest)
                    file.write(b"\n")
                except ValueError:
                    file.truncate(len(whole + newline))

    def append(self, result: Result) -> None:
        record = {"schema": SCHEMA} | {name: getattr(result, name) for name in _FIELDS}
        record["message"] = result.message[:MAX_MESSAGE]
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")
            os.fsync(file.fileno())
        self._started.unlink(missing_ok=True)

    def close(self) -> None:
        """A shard that got no test still leaves a file for `report`."""
        self.path.touch()


def refuse_other_setups(earlier: Iterable[Result], torch: str, backend_for: Callable[[int], str]) -> None:
    for result in earlier:
        if result.torch != torch:
            raise UsageError(f"cannot resume: the results are from torch {result.torch}, and this is {torch}")
        if result.backend and result.backend != (backend := backend_for(len(result.devices))):
            raise UsageError(f"cannot resume: the results are from the {result.backend} backend, and this is {backend}")


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 1 to N, such as 1/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def holds(self, test: str) -> bool:
        """By name alone, so that machines agree even if they collect different tests."""
        return int.from_bytes(hashlib.sha256(test.encode(errors="replace")).digest()[:8]) % self.count == self.index - 1
