"""Put back what a journal lists, last change first, but never over what another program has written."""

import contextlib
import filecmp
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import assert_never

from rankwise.audit.launch.journal import (
    AttributesChanged,
    Created,
    Journal,
    Moved,
    OtherWrote,
    ScriptWrote,
    SetAside,
    Step,
    StoreMade,
    TimeChanged,
    Undone,
    Version,
    Written,
    read_journal,
    status_of,
    version_of,
)
from rankwise.audit.launch.originals import COPY_SUFFIX, copy_content, entries_digest, extended_attributes
from rankwise.audit.launch.stores import remove_if_empty
from rankwise.records.errors import UsageError

ORIGINAL_SUFFIX = ".before-audit"
# A script may go on writing this long after the journal's last line has reached the disk.
_CRASH_NANOSECONDS = 5 * 10**9
# The keeper looks at an open file several times in this while.
_GROWING_NANOSECONDS = 2 * 10**8


@dataclass
class Restored:
    # What was there before, and is as it was again.
    put_back: set[str] = field(default_factory=set)
    # What the script made.
    removed: set[str] = field(default_factory=set)
    # What another program changed too, and where its earlier version now is, if it had one.
    conflicts: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Crash:
    """An audit whose keeper died, so that the journal lacks the script's last writes."""

    # The journal's time.
    last_alive: int
    has_restarted: bool

    def could_have_left(self, status: os.stat_result) -> bool:
        return status.st_mtime_ns <= self.last_alive + _CRASH_NANOSECONDS

    def explains(self, status: os.stat_result, versions: set[Version]) -> bool:
        """Whether the script made this version too. Without a restart, only a file that kept growing is in doubt."""
        if not self.could_have_left(status):
            return False
        _, size, modified = max(versions, key=lambda version: version[2])
        was_growing = len(versions) > 3 and modified > self.last_alive - _GROWING_NANOSECONDS and status.st_size >= size
        return self.has_restarted or was_growing


def undo(journal: Journal, crash: Crash | None = None) -> Restored:
    records = read_journal(journal.path)
    versions: dict[int, set[Version]] = {}
    for record in records:
        if isinstance(record, ScriptWrote):
            versions.setdefault(record.version[0], set()).add(record.version)
        elif isinstance(record, OtherWrote):
            versions.pop(record.inode, None)
    done = {record.line for record in records if isinstance(record, Undone)}
    shared = {record.inode for record in records if isinstance(record, OtherWrote)}
    stores = [Path(record.path) for record in records if isinstance(record, StoreMade)]
    undoer, failures = _Undoer(versions, shared, crash), []
    for line, record in reversed(list(enumerate(records))):
        if isinstance(record, Step) and line not in done:
            try:
                undoer.undo(record)
            except OSError as error:
                failures.append(f"cannot put back {record.path}: {error.strerror or error}")
                continue
            with contextlib.suppress(OSError):  # A full disk must not stop what frees it.
                journal.add(Undone(line))
    if failures:
        places = " and ".join(map(str, dict.fromkeys([journal.path.parent, *stores])))
        raise UsageError(f"{failures[0]}. The originals are in {places}; the next audit in this folder tries again")
    for store in stores:
        for unfinished in store.glob(f"*{COPY_SUFFIX}"):
            unfinished.unlink()
        remove_if_empty(store)
    return undoer.restored


class _Undoer:
    """Each step may be undone twice, or may never have been carried out."""

    def __init__(self, versions: dict[int, set[Version]], shared: set[int], crash: Crash | None) -> None:
        # By inode: the versions that the script made, and the files that another program wrote too.
        self.versions, self.shared = versions, shared
        self.crash = crash
        self.restored = Restored()

    def undo(self, step: Step) -> None:
        status = status_of(step.path)
        match step:
            case Created():
                self._remove(step, status)
            case SetAside():
                self._bring_back(step, status)
            case Moved():
                self._move_back(step, status)
            case Written():
                self._write_back(step, status)
            case AttributesChanged():
                self._reset_attributes(step, status)
            case TimeChanged():
                self._reset_time(step, status)
            case _:
                assert_never(step)

    def _is_scripts(self, status: os.stat_result) -> bool:
        if not stat.S_ISREG(status.st_mode) or status.st_ino not in self.versions:
            return False
        versions = self.versions[status.st_ino]
        return version_of(status) in versions or (self.crash is not None and self.crash.explains(status, versions))

    def _remove(self, step: Created, status: os.stat_result | None) -> None:
        if status is None or stat.S_IFMT(status.st_mode) != step.kind:
            return
        if step.kind == stat.S_IFDIR:
            shutil.rmtree(os.path.join(step.path, "__pycache__"), ignore_errors=True)
            if os.listdir(step.path):
                return  # A cache is in it, or another program's file.
            os.rmdir(step.path)
        elif self._is_as_made(step, status):
            os.unlink(step.path)
        else:
            self.restored.conflicts.setdefault(step.path, None)
            return
        if step.path in self.restored.put_back:
            self.restored.put_back.remove(step.path)  # The script itself had moved or removed it again.
        else:
            self.restored.removed.add(step.path)

    def _is_as_made(self, step: Created, status: os.stat_result) -> bool:
        if step.inode is not None:
            return status.st_ino == step.inode
        if step.kind == stat.S_IFLNK:
            return os.readlink(step.path) == step.target
        return step.kind != stat.S_IFREG or self._is_scripts(status) or self._was_just_made(status)

    def _was_just_made(self, status: os.stat_result) -> bool:
        """Whether it is an empty file from the moment of a crash, which came before the journal had its version."""
        is_blank = not status.st_size and status.st_ino not in self.shared
        return is_blank and self.crash is not None and self.crash.could_have_left(status)

    def _bring_back(self, step: SetAside, status: os.stat_result | None) -> None:
        kept = status_of(step.kept)
        if kept is None:
            return
        if status and stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(kept.st_mode) and not os.listdir(step.kept):
            os.rmdir(step.kept)
        elif status and (os.path.samestat(status, kept) or version_of(status) == step.before):
            os.unlink(step.kept)  # The original never left.
        else:
            self._put(step.kept, step.path, status)

    def _move_back(self, step: Moved, status: os.stat_result | None) -> None:
        moved = status_of(step.to)
        if moved and moved.st_ino == step.inode:
            self._put(step.to, step.path, status)

    def _put(self, original: str, path: str, status: os.stat_result | None) -> None:
        if status and not self._is_scripts(status):
            shutil.move(original, self._beside(path))
            return
        if status:
            os.unlink(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.move(original, path)
        self.restored.put_back.add(path)

    def _write_back(self, step: Written, status: os.stat_result | None) -> None:
        inode, size, modified = step.before
        if step.copy and not os.path.exists(step.copy):
            return
        if status and status.st_ino == inode and (version_of(status) == step.before or self._is_scripts(status)):
            differs = step.copy is not None and not filecmp.cmp(step.copy, step.path, shallow=False)
            with _writable(step.path, status):
                if step.copy and differs:
                    copy_content(step.copy, step.path)
                elif status.st_size != size:
                    os.truncate(step.path, size)
            if differs or version_of(status) != step.before:
                _set_time(step.path, status, modified)
                self.restored.put_back.add(step.path)
            if step.copy:
                os.unlink(step.copy)
        elif step.copy:
            self._put(step.copy, step.path, status)
            _set_time(self.restored.conflicts.get(step.path) or step.path, status, modified)
        elif status and status.st_ino == inode and 0 < size <= status.st_size:
            beside = self._beside(step.path)
            copy_content(step.path, beside)
            os.truncate(beside, size)
            _set_time(beside, status, modified)
        elif status:
            self.restored.conflicts.setdefault(step.path, None)

    def _beside(self, path: str) -> str:
        names = (f"{path}{ORIGINAL_SUFFIX}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        name = next(name for name in names if not os.path.lexists(name))
        self.restored.conflicts[path] = name
        return name

    def _reset_attributes(self, step: AttributesChanged, status: os.stat_result | None) -> None:
        if status is None or status.st_ino != step.inode:
            return
        extended = extended_attributes(step.path)
        if (stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid), extended) == (
            step.mode,
            step.owner,
            step.extended,
        ):
            return
        if (status.st_uid, status.st_gid) != step.owner:
            os.lchown(step.path, *step.owner)
        for name in extended.keys() - step.extended.keys():
            os.removexattr(step.path, name, follow_symlinks=False)
        for name, value in step.extended.items() - extended.items():
            os.setxattr(step.path, name, bytes.fromhex(value), follow_symlinks=False)
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(step.path, step.mode)
        self.restored.put_back.add(step.path)

    def _reset_time(self, step: TimeChanged, status: os.stat_result | None) -> None:
        inode, _, modified = step.before
        if status and status.st_ino == inode and entries_digest(step.path) == step.entries:
            _set_time(step.path, status, modified)


@contextlib.contextmanager
def _writable(path: str, status: os.stat_result) -> Iterator[None]:
    """A script can write through a descriptor after it has made the file read-only."""
    if os.access(path, os.W_OK) or status.st_uid != os.geteuid():
        yield
        return
    os.chmod(path, status.st_mode | stat.S_IWUSR)
    try:
        yield
    finally:
        os.chmod(path, status.st_mode)


def _set_time(path: str, status: os.stat_result | None, modified: int) -> None:
    with contextlib.suppress(PermissionError):  # Only the owner may, though others may write.
        os.utime(path, ns=(status.st_atime_ns if status else modified, modified), follow_symlinks=False)
