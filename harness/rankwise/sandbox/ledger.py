"""All that the sandbox makes on disk, and its removal. No file of the user's depends on any of this."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rankwise.records.errors import UsageError
from rankwise.sandbox.view import status_of

# How the names of the sandbox's own folders begin. The script does not see them.
OWN_FOLDERS = _STORE, _RECORDS = ".rankwise-sandbox-", "rankwise-records-"
# The marks of such a folder, of what is about to be made, and of what has gone again.
_OWN, _PLANNED, _GONE = "own", "planned", ""
# A keeper whose launcher was just killed is still cleaning up.
_LOCK_SECONDS = 5
_PLANNING_SECONDS = 5


def _mark(status: os.stat_result) -> str:
    """A mark that differs once another program has written to a file, or has replaced it."""
    kind = stat.S_IFMT(status.st_mode)
    return f"{kind} {status.st_size} {status.st_ctime_ns}" if kind in (stat.S_IFREG, stat.S_IFLNK) else str(kind)


class Ledger:
    """Locks the working folder, removes what a killed sandbox left, and notes each new thing before it is made.

    Private files lie in *stores*, on the disk where the script meant to have them.
    """

    def __init__(self, working_folder: str) -> None:
        self.working_folder = working_folder
        self.home, self._file = _lock(working_folder)
        self._marks = self._read()
        self._stores: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self.records = ""
        self.left_behind = sorted(self.made)
        self.clear()
        self.left_behind = [path for path in self.left_behind if not os.path.lexists(path)]
        self.records = self._own_folder(os.path.realpath(tempfile.gettempdir()), _RECORDS)

    @property
    def made(self) -> list[str]:
        """The real names that the script has made."""
        return [path for path, mark in self._marks.items() if mark != _OWN]

    @property
    def stores(self) -> dict[str, str]:
        """The hidden stores, each by a folder whose files it holds."""
        return {store: folder for folder, store in self._stores.items()}

    def has_made(self, path: str) -> bool:
        status = status_of(path) if path in self._marks else None
        return status is not None and _mark(status) == self._marks[path]

    def is_own(self, path: str) -> bool:
        """Whether it is in a store, or among the records."""
        return self._marks.get(os.path.dirname(path)) == _OWN or f"{path}/".startswith(f"{self.records}/")

    def hides_something_in(self, folder: str) -> bool:
        return folder in self._stores or folder in (os.path.dirname(self.home), os.path.dirname(self.records))

    def make(self, path: str, create: Callable[[], object]) -> None:
        """`create` must fail if something else is there."""
        self._note(path, _PLANNED)
        try:
            create()
        except OSError:
            self._note(path, _GONE)
            raise
        self._note(path, _mark(os.lstat(path)))

    def expect_socket(self, path: str) -> None:
        self._note(path, str(stat.S_IFSOCK))

    def private_name(self, path: str) -> str:
        """An unused name in the store for that path."""
        folder = os.path.dirname(path)
        while folder in self._marks or os.path.realpath(folder) != folder or not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        working = self.working_folder
        if Path(folder).is_relative_to(working) and os.stat(folder).st_dev == os.stat(working).st_dev:
            folder = working if os.access(working, os.W_OK) else folder
        if folder not in self._stores:
            is_writable = os.access(folder, os.W_OK)
            self._stores[folder] = self._own_folder(folder if is_writable else os.path.dirname(self.records), _STORE)
        return f"{self._stores[folder]}/{next(self._numbers)}"

    def remove(self, path: str) -> None:
        """A real name of the script's, unless another program has taken it over."""
        if not self.has_made(path) or (os.path.isfile(path) and not os.path.islink(path) and _has_a_writer(path)):
            return
        with contextlib.suppress(OSError):  # A folder stays if a cache is in it, or another program's file.
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
            self._note(path, _GONE)

    def clear(self) -> list[str]:
        """Remove all but the records. It returns the files that stay, since another program has taken them over."""
        for path in sorted(self._marks, reverse=True):
            if self._marks[path] != _OWN:
                if self.has_made(path) and not os.path.islink(path):
                    shutil.rmtree(f"{path}/__pycache__", ignore_errors=True)
                self.remove(path)
            elif path != self.records and os.path.basename(path).startswith(OWN_FOLDERS):
                shutil.rmtree(path, ignore_errors=True)
        staying = [path for path in self.made if os.path.lexists(path) and not os.path.isdir(path)]
        self._marks.clear()
        self._stores.clear()
        os.ftruncate(self._file, 0)
        if self.records:
            self._note(self.records, _OWN)
        return staying

    def release(self) -> None:
        self.records = ""
        self.clear()
        shutil.rmtree(self.home, ignore_errors=True)
        os.close(self._file)
        with contextlib.suppress(OSError):  # NFS keeps a removed file until it is closed.
            os.rmdir(self.home)

    def _own_folder(self, parent: str, prefix: str) -> str:
        path = os.path.join(parent, prefix + secrets.token_hex(4))
        self._note(path, _OWN)
        os.mkdir(path, 0o700)
        return path

    def _note(self, path: str, mark: str) -> None:
        self._marks[path] = mark
        if mark == _GONE:
            del self._marks[path]
        os.write(self._file, f"{json.dumps([self.working_folder, path, mark])}\n".encode())

    def _read(self) -> dict[str, str]:
        marks: dict[str, str] = {}
        with open(self._file, "rb", closefd=False) as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # A crash can tear a line.
                    folder, path, mark = json.loads(line)
                    if folder == self.working_folder:  # Otherwise the ledger was copied here, with its folder.
                        marks[path] = mark
        noted_at = os.fstat(self._file).st_mtime
        for path in [path for path, mark in marks.items() if mark == _PLANNED]:
            status = status_of(path)
            has_content = status and stat.S_ISREG(status.st_mode) and status.st_size
            if status and not has_content and abs(status.st_ctime - noted_at) < _PLANNING_SECONDS:
                marks[path] = _mark(status)
        return {path: mark for path, mark in marks.items() if mark != _GONE}


def _lock(working_folder: str) -> tuple[str, int]:
    """The ledger's folder and descriptor. It is in the working folder, which outlives a container."""
    home = f"{working_folder.rstrip('/')}/{_STORE}user{os.geteuid()}"
    if not os.access(working_folder, os.W_OK):
        digest = hashlib.sha256(os.fsencode(home)).hexdigest()[:12]
        home = f"{os.path.realpath(tempfile.gettempdir())}/{_STORE}{digest}"
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):  # Its holder has just removed it.
            os.makedirs(home, 0o700, exist_ok=True)
            file = os.open(f"{home}/ledger", os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
            if _is_locked_now(file) and os.fstat(file).st_nlink:
                return home, file
            os.close(file)
        time.sleep(0.05)
    raise UsageError(f"another audit is running in {working_folder}; wait for it to end")


def _is_locked_now(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True


def _has_a_writer(path: str) -> bool:
    """A job that has opened its log has changed nothing yet. It keeps others from a lease, but so may NFS."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if _is_denied(file.fileno(), fcntl.F_RDLCK):
            with tempfile.TemporaryFile(dir=os.path.dirname(path)) as unshared:
                return not _is_denied(unshared.fileno(), fcntl.F_WRLCK)
    return False


def _is_denied(file: int, lease: int) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, lease)
    except BlockingIOError:
        return True
    return False
