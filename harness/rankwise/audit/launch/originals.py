"""Keep what a change is about to destroy, and write to the journal how to put it back."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import stat
from pathlib import Path

from rankwise.audit.launch.journal import (
    AttributesChanged,
    Created,
    Journal,
    Moved,
    SetAside,
    StoreMade,
    TimeChanged,
    Written,
    version_of,
)
from rankwise.audit.launch.stores import Stores, mount_of, sync

COPY_SUFFIX = ".copy"
_FICLONE = 0x40049409


def entries_digest(path: str) -> str:
    """Of a folder's names. It is empty for anything else."""
    with contextlib.suppress(OSError):
        if not os.path.islink(path):
            return hashlib.sha256(os.fsencode("/".join(sorted(os.listdir(path))))).hexdigest()
    return ""


def extended_attributes(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError):  # Not every file system has them.
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    return {}


def copy_content(source: str, target: str) -> None:
    """By a reflink where the file system has them."""
    try:
        with open(source, "rb") as read, open(target, "wb") as write:
            fcntl.ioctl(write, _FICLONE, read.fileno())
    except OSError:
        shutil.copyfile(source, target)
    sync(target)


class Originals:
    """Those of one run. Whatever could be lost is in the journal, on disk, before it is touched."""

    def __init__(self, journal: Journal, stores: Stores) -> None:
        self.journal, self.stores = journal, stores
        self._paths: set[str] = set()
        # Where each original is now, by its device and inode.
        self.kept_at: dict[tuple[int, int], str] = {}
        self._store_for: dict[tuple[str, int], Path] = {}
        self._timed: set[tuple[str, int]] = set()
        self._numbers = itertools.count(1)

    def holds_a_store(self, path: str) -> bool:
        return any(store.is_relative_to(path) for store in self._stores_in_use())

    def is_in_a_store(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{store}/") for store in self._stores_in_use())

    def _stores_in_use(self) -> list[Path]:
        return [self.journal.path.parent, *self._store_for.values()]

    def has_step_for(self, path: str) -> bool:
        """For the path itself, or for a folder above it that was moved or set aside."""
        while path != "/" and path not in self._paths:
            path = os.path.dirname(path)
        return path in self._paths

    def note_created(self, step: Created) -> None:
        self.keep_time(os.path.dirname(step.path))
        self.journal.add(step)

    def note_moved(self, path: str, to: str) -> None:
        for each in (path, to):
            self.keep_time(os.path.dirname(each))
        self._paths.add(to)
        self._commit(Moved(path, to, os.lstat(path).st_ino))

    def set_aside(self, path: str, stays: bool = False) -> None:
        """With `stays`, by a link where that is possible, so that a rename over it leaves no gap for readers."""
        self.keep_time(os.path.dirname(path))
        status, kept = os.lstat(path), self._new_name(path, ".kept")
        self._commit(SetAside(path, kept, version_of(status)))
        self.kept_at[status.st_dev, status.st_ino] = kept
        if stays:
            with contextlib.suppress(OSError):
                return os.link(path, kept, follow_symlinks=False)
        shutil.move(path, kept, copy_function=_copy_to_disk)

    def keep_length(self, path: str) -> None:
        self._commit(Written(path, version_of(os.stat(path)), None))

    def keep_content(self, path: str) -> None:
        before, copy = version_of(os.stat(path)), self._new_name(path, COPY_SUFFIX)
        copy_content(path, copy)
        sync(os.path.dirname(copy))
        self._commit(Written(path, before, copy))

    def keep_attributes(self, path: str) -> None:
        status = os.lstat(path)
        owner = status.st_uid, status.st_gid
        self._commit(
            AttributesChanged(path, status.st_ino, stat.S_IMODE(status.st_mode), owner, extended_attributes(path))
        )

    def keep_time(self, path: str) -> None:
        status = os.lstat(path)
        if (path, status.st_ino) not in self._timed:
            self._timed.add((path, status.st_ino))
            self.journal.add(TimeChanged(path, version_of(status), entries_digest(path)))

    def _commit(self, step: SetAside | Moved | Written | AttributesChanged) -> None:
        if not isinstance(step, AttributesChanged):
            self._paths.add(step.path)
        self.journal.add(step)
        self.journal.sync()

    def _new_name(self, path: str, suffix: str) -> str:
        """It shows what the file is, for a person who has to do without the journal."""
        folder = Path(path).parent
        if (mount := mount_of(folder)) not in self._store_for:
            self._store_for[mount] = self.stores.make(folder)
            self.journal.add(StoreMade(str(self._store_for[mount])))
        name = os.fsdecode(os.fsencode(os.path.basename(path))[:200])
        while True:
            kept = f"{self._store_for[mount]}/{next(self._numbers)}-{name}{suffix}"
            if not os.path.lexists(kept):
                return kept


def _copy_to_disk(source: str, target: str) -> None:
    copy_content(source, target)
    shutil.copystat(source, target)
