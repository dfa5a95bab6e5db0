"""The results file: one JSON line for each test or sweep cell, appended as it ends."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from rankwise.records.errors import UsageError

SCHEMA = 1
OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed")
MAX_MESSAGE = 4000
MAX_FILE_BYTES, _MAX_LINE_BYTES = 1 << 30, 16 << 20
# The `test` of the line that stands in for a run's first result.
PLACEHOLDER = "(a run with no result)"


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
    # The run's part of the tests, as I/N, and a digest of the arguments that chose them. Release 0.1.0 has neither.
    shard: str | None = None
    selection: str | None = None
    # The libraries that carried its collectives: under NCCL, CPU tensors go over Gloo.
    collectives_on: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Result":
        return cls(**{name: record[name] for name in _FIELDS if name in record})

    @property
    def is_placeholder(self) -> bool:
        return self.test == PLACEHOLDER

    @property
    def part(self) -> "RunShard":
        return RunShard.parse(self.shard) if self.shard else ALL_TESTS

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")


_FIELDS = tuple(item.name for item in fields(Result))
_LINE_START = b'{"schema": '


def read_results(path: Path) -> list[Result]:
    """A last line that a kill has torn is left out. Any other damage is an error."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a results file")
        with path.open("rb") as file:
            return list(_results_in(file, path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _results_in(file: BinaryIO, path: Path) -> Iterator[Result]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        try:
            if line := line.removeprefix(codecs.BOM_UTF8).lstrip():
                yield _parse(line, f"{path}, line {number}")
        except ValueError:
            # A torn line is cut off before the next is added, so some other file of one line must not pass for one.
            start = _LINE_START if number == 1 else b"{"
            if line.endswith(b"\n") or not start.startswith(line[: len(start)]) or file.read(1):
                raise UsageError(f"{path}, line {number}: not a rankwise result") from None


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
    return Result.of(data)


def as_line(result: Result) -> bytes:
    record = {"schema": SCHEMA} | {name: getattr(result, name) for name in _FIELDS}
    return json.dumps(record | {"message": result.message[:MAX_MESSAGE]}).encode() + b"\n"


@dataclass(frozen=True)
class RunShard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "RunShard":
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 1 to N, such as 1/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def holds(self, test: str) -> bool:
        """By name alone, so that machines agree even if they collect different tests."""
        return int.from_bytes(hashlib.sha256(test.encode(errors="replace")).digest()[:8]) % self.count == self.index - 1


ALL_TESTS = RunShard(1, 1)
