"""Tell the script's writes to a file from another program's.

Writes are not seen, but opens and closes are. A file that changes while the script has it closed, or that is closed
more often than the script opened it, has had another writer.
"""

import contextlib
import ctypes
import enum
import errno
import glob
import os
import resource
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise.audit.launch.journal import Journal, OtherWrote, ScriptWrote, Version, version_of

_IN_CLOSE_WRITE, _IN_IGNORED = 0x8, 0x8000
_EVENT = struct.Struct("iIII")
# All of a user's programs share a limit, which may be as low as 8,192.
_MAX_WATCHES = 2000
_libc = ctypes.CDLL(None, use_errno=True)


class Kept(enum.IntEnum):
    """How much of a file's earlier state can be put back."""

    NOTHING = 0
    LENGTH = 1
    CONTENT = 2
    # The script made the file, so it has no earlier state.
    NOT_NEEDED = 3


@dataclass(eq=False)
class _File:
    key: tuple[int, int]
    kept: Kept
    first_size: int
    version: Version | None = None
    opens: int = 0
    # A call that changes the time or the length has been let through, and may not have been carried out yet.
    expects_change: bool = False


def _key(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Writers:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.events: int = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._files: dict[tuple[int, int], _File] = {}
        # For each file that the script may still change: a handle, which follows it through renames.
        self._handles: dict[_File, int] = {}
        # Oldest first. None stands for a folder.
        self._watches: dict[int, _File | None] = {}
        self._written_before = {process: _bytes_written(process) for process in glob.glob("/proc/[0-9]*")}
        # Some descriptors must be left for putting the files back.
        self._max_handles = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64

    def kept(self, status: os.stat_result) -> Kept:
        """Of the file as it is now. Nothing is kept of what another program has written since."""
        file = self._files.get(_key(status))
        if file is None or (file not in self._handles and file.version != version_of(status)):
            return Kept.NOTHING
        return file.kept

    def opened(self, descriptor: int, path: str, kept: Kept, for_writing: bool) -> None:
        file = self._track(f"/proc/self/fd/{descriptor}", kept)
        file.expects_change = False
        if for_writing:
            file.opens += 1
            # The kernel merges equal events that follow each other. The folder's own keep two closes apart.
            self._watch(os.path.dirname(path), None)
            self._watch(f"/proc/self/fd/{descriptor}", file)
        self._note(file)

    def will_change(self, path: str, kept: Kept) -> None:
        file = self._track(path, kept)
        self._note(file)
        file.expects_change = True
        self._hold(file, path)

    def catch_up(self) -> None:
        """Note the files' versions, so that the journal is right even if nobody lives to finish it."""
        for watch, mask in self._read_events():
            file = self._watches.pop(watch, None) if mask & _IN_IGNORED else self._watches.get(watch)
            if file and mask & _IN_CLOSE_WRITE and self._files.get(file.key) is file:
                file.opens -= 1
                if file.opens < 0:
                    self._dispute(file)
        for file in list(self._handles):
            self._note(file)

    def finish(self) -> None:
        """After the script's processes have ended. Whoever still has one of the files open is another program."""
        try:
            self.catch_up()
            for link, status in _open_for_writing() if self._files else ():
                file = self._files.get(_key(status))
                if file and self._may_have_written(link, file):
                    self._dispute(file)
        finally:
            for descriptor in (*self._handles.values(), self.events):
                os.close(descriptor)

    def _may_have_written(self, link: str, file: _File) -> bool:
        """Not so a dashboard that only keeps a database open, or a run that has added nothing to its log."""
        process = link.partition("/fd/")[0]
        try:
            _, position, _, flags, *_ = Path(link.replace("/fd/", "/fdinfo/")).read_text().split()
        except OSError:
            return True
        if int(flags, 8) & os.O_APPEND:
            return int(position) > file.first_size
        written = _bytes_written(process)
        return written is None or written != self._written_before.get(process)

    def _track(self, path: str, kept: Kept) -> _File:
        status = os.stat(path)
        if self.kept(status) is Kept.NOTHING:
            # The version that the script finds is not its own.
            found = None if kept is Kept.NOT_NEEDED else version_of(status)
            self._files[_key(status)] = _File(_key(status), kept, status.st_size, found)
        file = self._files[_key(status)]
        file.kept = kept
        self._hold(file, path)
        return file

    def _hold(self, file: _File, path: str) -> None:
        if file not in self._handles:
            if len(self._handles) >= self._max_handles:
                raise OSError(errno.EMFILE, "the script has too many files open for writing; raise `ulimit -Hn`")
            self._handles[file] = os.open(path, os.O_PATH)

    def _note(self, file: _File) -> None:
        try:
            status = os.fstat(self._handles[file])
        except OSError:  # On NFS, a removed file's handle goes stale.
            status = None
        if status is None or not status.st_nlink:
            return self._forget(file)
        if version_of(status) != file.version:
            file.version = version_of(status)
            file.expects_change = False
            self.journal.add(ScriptWrote(file.version))
        if not file.opens and not file.expects_change:
            os.close(self._handles.pop(file))

    def _dispute(self, file: _File) -> None:
        self.journal.add(OtherWrote(file.key[1]))
        self._forget(file)

    def _forget(self, file: _File) -> None:
        del self._files[file.key]
        if file in self._handles:
            os.close(self._handles.pop(file))

    def _watch(self, path: str, file: _File | None) -> None:
        with contextlib.suppress(PermissionError):  # It takes the right to read.
            watch = _checked(_libc.inotify_add_watch(self.events, os.fsencode(path), _IN_CLOSE_WRITE))
            self._watches.pop(watch, None)
            self._watches[watch] = file
        if len(self._watches) > _MAX_WATCHES + len(self._handles):
            oldest = next(watch for watch, each in self._watches.items() if each not in self._handles)
            _libc.inotify_rm_watch(self.events, oldest)
            del self._watches[oldest]

    def _read_events(self) -> Iterator[tuple[int, int]]:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.events, 1 << 16):
                offset = 0
                while offset < len(data):
                    watch, mask, _, name_size = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + name_size
                    yield watch, mask


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}; raise fs.inotify's limits")
    return result


def _open_for_writing() -> Iterator[tuple[str, os.stat_result]]:
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                yield link, os.stat(link)


def _bytes_written(process: str) -> int | None:
    """To any file. `process` is its folder in /proc."""
    try:
        return int(Path(process, "io").read_text().split()[3])
    except OSError:
        return None
