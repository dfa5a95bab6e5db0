"""The undo log: one JSON line for each change, written before the change is made."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

# A file's inode, size and modification time. The device is left out, since its number can change with a restart.
Version = tuple[int, int, int]


def version_of(status: os.stat_result) -> Version:
    return status.st_ino, status.st_size, status.st_mtime_ns


def status_of(path: str) -> os.stat_result | None:
    """Of the entry itself, if it is a link. None if there is none."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


# The steps, each of which can be undone.


@dataclass(frozen=True)
class Created:
    """There was nothing at `path`. `kind` is the new entry's `stat.S_IFMT`."""

    path: str
    kind: int
    # Of a symbolic link.
    target: str | None = None
    # Of a hard link.
    inode: int | None = None


@dataclass(frozen=True)
class SetAside:
    """What was at `path` is at `kept`."""

    path: str
    kept: str
    before: Version


@dataclass(frozen=True)
class Moved:
    """What was at `path` is at `to`, where the script put it."""

    path: str
    to: str
    inode: int


@dataclass(frozen=True)
class Written:
    """The file is changed where it is. Without a `copy`, only its length and its time may change."""

    path: str
    before: Version
    copy: str | None


@dataclass(frozen=True)
class AttributesChanged:
    path: str
    inode: int
    mode: int
    owner: tuple[int, int]
    # The extended attributes, in hexadecimal.
    extended: dict[str, str]


@dataclass(frozen=True)
class TimeChanged:
    """Of what is no regular file. A folder gets its time back only if it has the same `entries` again."""

    path: str
    before: Version
    entries: str


Step = Created | SetAside | Moved | Written | AttributesChanged | TimeChanged


# What else undoing needs to know.


@dataclass(frozen=True)
class Began:
    host: str
    boot: str
    # The audit's folder in TMPDIR.
    records: str


@dataclass(frozen=True)
class StoreMade:
    path: str


@dataclass(frozen=True)
class ScriptWrote:
    """A version of a file that the audited processes made, and nobody else."""

    version: Version


@dataclass(frozen=True)
class OtherWrote:
    """Another program wrote this file as well, so no version of it so far is the script's alone."""

    inode: int


@dataclass(frozen=True)
class Undone:
    line: int


Record = Step | Began | StoreMade | ScriptWrote | OtherWrote | Undone
_KINDS = {kind.__name__: kind for kind in get_args(Record)}


def read_journal(path: Path) -> list[Record]:
    records = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        kind, fields = json.loads(line)
        records.append(_KINDS[kind](**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}))
    return records


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._is_synced = True
        # A crash can tear the last line. Its change was never made.
        content = path.read_bytes()
        if not content.endswith(b"\n"):
            os.ftruncate(self._descriptor, content.rfind(b"\n") + 1)

    def add(self, record: Record) -> None:
        line = (json.dumps([type(record).__name__, vars(record)]) + "\n").encode()
        while line:
            line = line[os.write(self._descriptor, line) :]
        self._is_synced = False

    def sync(self) -> None:
        if not self._is_synced:
            os.fsync(self._descriptor)
            self._is_synced = True

    def start_over(self, began: Began) -> None:
        os.ftruncate(self._descriptor, 0)
        self.add(began)
        self.sync()

    def remove(self) -> None:
        os.close(self._descriptor)
        self.path.unlink()
