"""The results file: one JSON line for each test or sweep cell, appended as it ends."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

from rankwise.records.errors import UsageError
from rankwise.records.usage import is_stored_usage

SCHEMA = 1
OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed")
MAX_MESSAGE = 4000
MAX_FILE_BYTES = 1 << 30
_MAX_LINE_BYTES = 16 << 20
# The `test` of the placeholder: the line that a run writes first, and removes with its first result.
PLACEHOLDER = "(a run with no result)"
# The `test` of the one line of a shard that got no test, which would otherwise look missing.
EMPTY_SHARD = "(a shard with no test)"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, slots=True)
class Result:
    """One line of a results file: how one try of a test ended. docs/reference.md describes the fields."""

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
    # For each of its checks: the backend, the mesh and the verdict's usage.
    usage: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Result":
        return cls(**{name: record[name] for name in _FIELDS if name in record})

    @property
    def is_placeholder(self) -> bool:
        return self.test == PLACEHOLDER

    @property
    def is_of_a_test(self) -> bool:
        return self.test not in (PLACEHOLDER, EMPTY_SHARD)

    @property
    def run_shard(self) -> "RunShard":
        return RunShard.parse(self.shard) if self.shard else ALL_TESTS

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")


_FIELDS = tuple(item.name for item in fields(Result))
_REQUIRED = ("test", "outcome", "torch", "run", "at")
# The JSON types that each field may have. The lists but `usage` hold strings.
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_REQUIRED, "message", "rerun"), (str,)),
    **dict.fromkeys(("signature", "backend", "shard", "selection"), (str, NoneType)),
    **dict.fromkeys(("devices", "torch_paths", "collectives_on", "usage"), (list,)),
    "schema": (int,),
    "seconds": (float, int),
    "failing_rank": (int, NoneType),
    "disabled": (bool,),
    "details": (dict, NoneType),
    "remaining": (int,),
}
_LINE_START = b'{"schema": '


def read_results(path: Path) -> list[Result]:
    """The results in a file. A last line that a kill has torn is left out. Any other damage is an error."""
    try:
        return list(each_result(path))
    except MemoryError:
        pass  # The handler's traceback would keep the list alive.
    raise UsageError(f"out of memory while reading {path}; split it, or use a machine with more")


def each_result(path: Path) -> Iterator[Result]:
    """As `read_results`, but one at a time."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a results file")
        with path.open("rb") as file:
            yield from _results_in(file, path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _results_in(file: BinaryIO, path: Path) -> Iterator[Result]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        line = line.removeprefix(codecs.BOM_UTF8).lstrip()
        try:
            if line:
                yield _parse(line, f"{path}, line {number}")
        except (ValueError, RecursionError):
            # A torn line is cut off before the next is added, so some other file of one line must not pass for one.
            start = _LINE_START if number == 1 else b"{"
            if line.endswith(b"\n") or not start.startswith(line[: len(start)]) or file.read(1):
                raise UsageError(f"{path}, line {number}: not a rankwise result") from None


def _parse(line: bytes, where: str) -> Result:
    data = json.loads(line)
    if isinstance(data, dict) and isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise UsageError(f"{where}: written by a newer rankwise (schema {data['schema']})")
    if not isinstance(data, dict) or not all(name in data for name in _REQUIRED):
        raise UsageError(f"{where}: not a rankwise result")
    for name, value in data.items():
        if name in _TYPES and not _is_valid(name, value):
            raise UsageError(f"{where}: `{name}` cannot be {json.dumps(value)[:60]}")
    return Result.of(data)


def _is_valid(name: str, value: Any) -> bool:
    if type(value) not in _TYPES[name]:
        return False
    if name == "usage":
        return all(map(is_stored_usage, value))
    if type(value) is list:
        return all(type(item) is str for item in value)
    if name == "outcome":
        return value in OUTCOMES
    if name == "shard" and value is not None:
        try:
            RunShard.parse(value)
        except UsageError:
            return False
    return True


def as_line(result: Result) -> bytes:
    record = {"schema": SCHEMA} | {name: getattr(result, name) for name in _FIELDS}
    return json.dumps(record | {"message": result.message[:MAX_MESSAGE]}).encode() + b"\n"


@dataclass(frozen=True)
class RunShard:
    """Part `index` of `count` of a run's tests, counting from 1."""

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
        """Whether a test is in this shard. That goes by its name alone, so machines agree whatever they collect."""
        return int.from_bytes(hashlib.sha256(test.encode(errors="replace")).digest()[:8]) % self.count == self.index - 1


ALL_TESTS = RunShard(1, 1)
