"""The hidden folders in which originals wait: one on each file system, so that setting a file aside is a rename."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rankwise.audit.launch.journal import status_of
from rankwise.records.errors import UsageError

JOURNAL = "journal"
# A store may have to lie in a checkout, and a script may refuse one with untracked files.
_IGNORE = ".gitignore"


def mount_of(path: Path | str) -> tuple[str, int]:
    """A rename crosses no mount, even to the same disk, and no border between btrfs's subvolumes."""
    handle = os.open(path, os.O_PATH)
    try:
        info = Path(f"/proc/self/fdinfo/{handle}").read_text()
        return re.findall(r"mnt_id:\s*(\d+)", info)[0], os.stat(
            path if os.path.isdir(path) else Path(path).parent
        ).st_dev
    finally:
        os.close(handle)


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Stores:
    """Those of the audits in one working folder. They are as far from the script's own folders as they can be."""

    def __init__(self, working_folder: Path) -> None:
        self.working_folder = working_folder
        digest = hashlib.sha256(os.fsencode(working_folder)).hexdigest()[:12]
        self.name = f".rankwise-audit-{os.geteuid()}-{digest}"

    def journals(self) -> list[Path]:
        """Of audits in this folder that have not ended, or did not end well."""
        stores = dict.fromkeys(place / self.name for place in self._places(self.working_folder))
        return [store / JOURNAL for store in stores if _is_own(store) and (store / JOURNAL).exists()]

    def make(self, near: Path) -> Path:
        """The store for a folder's files. It is on another file system only if theirs has no room for it."""
        for place in self._places(near):
            store = place / self.name
            with contextlib.suppress(OSError):
                store.mkdir(0o700)
                (store / _IGNORE).write_text("*\n")
                sync(place)
            if _is_own(store):
                return store
        raise UsageError(f"audit needs a folder that it may write to, to keep the files of {near} safe; set HOME")

    def _places(self, near: Path) -> Iterator[Path]:
        mount = mount_of(near)
        home = Path(os.path.realpath(os.path.expanduser("~")))
        if home.is_dir() and not home.is_relative_to(self.working_folder) and mount_of(home) == mount:
            yield home
        yield from (folder for folder in (*reversed(near.parents), near) if mount_of(folder) == mount)
        yield home
        yield Path(os.path.realpath(tempfile.gettempdir()))


def remove_if_empty(store: Path) -> None:
    """Anything else in it is a journal, or somebody's original."""
    with contextlib.suppress(OSError):
        if set(os.listdir(store)) <= {_IGNORE}:
            (store / _IGNORE).unlink(missing_ok=True)
            store.rmdir()


def _is_own(store: Path) -> bool:
    """In a shared folder, somebody else could have made it, with a journal that moves this user's files."""
    with contextlib.suppress(PermissionError):
        status = status_of(str(store))
        return status is not None and stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False
