"""Carry out the script's changes to files, in its own view alone."""

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Callable

from rankwise.records.errors import UsageError
from rankwise.sandbox import disks
from rankwise.sandbox.caches import Caches
from rankwise.sandbox.caller import call_error
from rankwise.sandbox.ledger import OWN_FOLDERS, Ledger
from rankwise.sandbox.uses import FileUses
from rankwise.sandbox.view import Place, View, status_of

_SQLITE_SIDECARS = ("-wal", "-shm", "-journal")
# A larger file is not copied for the sake of its mode or its times.
_SMALL_BYTES = 16 << 20
_MAX_MOVED_FILES = 10_000


def not_in_private(action: str, remedy: str = "give it an empty output folder") -> UsageError:
    return UsageError(f"the script would {action}, which it cannot do in private, so it was stopped before; {remedy}")


class Files:
    """What the script has changed since its files were last discarded.

    All that it writes goes to private files. Where a name is unused, a folder, a link or a pipe is really made, and a
    file gets an empty placeholder. So the script never writes to a file that another program can open.

    An `OSError` from a method goes to the script as its call's result. A `UsageError` ends the run.
    """

    def __init__(self, ledger: Ledger, caches: Caches, is_cancelled: Callable[[], bool]) -> None:
        self.ledger, self._caches, self._is_cancelled = ledger, caches, is_cancelled
        self.view = View()
        self.uses = FileUses()
        # The user's paths at which the script has something else, or nothing.
        self.shadowed: set[str] = set()

    @property
    def changed(self) -> set[str]:
        return {*self.shadowed, *self.ledger.made, *(path for path, real in self.view.private.items() if real)}

    def is_free(self, path: str) -> bool:
        """Whether the script may really change it."""
        if path.startswith("/proc/") and os.path.islink(path):  # A descriptor whose name has gone.
            status = os.stat(path)
            return not (stat.S_ISREG(status.st_mode) and status.st_nlink)
        if path.startswith(("/proc/", "/sys/")) or self.ledger.is_own(path):
            return True
        return self.view.is_public(path) and self._caches.may_change(path)

    def entries(self, folder: str) -> list[tuple[str, int, int]]:
        return [entry for entry in self.view.entries(folder) if not entry[0].startswith(OWN_FOLDERS)]

    def for_writing(self, place: Place, flags: int) -> str:
        """The real path to open. With `O_CREAT` it may be missing, and `adopt` must then follow."""
        status = status_of(place.real)
        if status is None:
            if not flags & os.O_CREAT:
                raise call_error(errno.ENOENT)
            self._require_writable_folder(place.path)
            return self.ledger.private_name(place.path)
        assert place.real
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise call_error(errno.EEXIST)
        if stat.S_ISREG(status.st_mode) and flags & (os.O_ACCMODE | os.O_TRUNC):
            if not os.access(place.real, os.W_OK):
                raise call_error(errno.EACCES)
            return self._own_copy(place.path, place.real, with_content=not flags & os.O_TRUNC)
        is_pipe = stat.S_ISFIFO(status.st_mode) and not self.ledger.has_made(place.path)
        if is_pipe or stat.S_ISBLK(status.st_mode) or place.path.startswith("/proc/"):
            raise not_in_private(f"write to {place.path}", "let it write to a new file")
        return place.real

    def adopt(self, path: str, real: str) -> None:
        """From now on, the path stands for that file."""
        is_unused = self.view.is_public(path) and not os.path.lexists(path)
        if is_unused and not path.startswith("/dev/shm/") and not self._is_sidecar(path):
            with contextlib.suppress(FileExistsError):
                self.ledger.make(path, lambda: open(path, "x").close())
        self.view.put(path, real)

    def make_folder(self, place: Place, mode: int) -> None:
        self._require_unused(place)
        self._make_folder(place.path, mode)

    def make_link(self, place: Place, target: str) -> None:
        self._require_unused(place)
        self._make(place.path, lambda real: os.symlink(target, real))

    def make_pipe(self, place: Place, mode: int) -> None:
        self._require_unused(place)
        self._require_public(place, "make the pipe")
        self._make(place.path, lambda real: os.mkfifo(real, mode))

    def will_bind(self, place: Place) -> None:
        if status_of(place.real):
            raise call_error(errno.EADDRINUSE)
        self._require_public(place, "make the socket")
        self.ledger.expect_socket(place.path)

    def will_execute(self, place: Place) -> None:
        """The kernel finds a program by its real name, so a new one is copied into its placeholder."""
        real, status = place.existing()
        if not os.access(real, os.X_OK) or not stat.S_ISREG(status.st_mode):
            raise call_error(errno.EACCES)
        if not self.ledger.has_made(place.path):
            raise not_in_private(f"run {place.path} after changing it", "build that beforehand")
        copied = os.stat(place.path)
        if (copied.st_size, copied.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
            os.unlink(place.path)
            self.ledger.make(place.path, lambda: disks.copy(real, place.path, True, self._is_cancelled))

    def link(self, source: Place, place: Place) -> None:
        real, status = source.existing()
        self._require_unused(place)
        if stat.S_ISLNK(status.st_mode) and not real.startswith("/proc/"):
            return self.make_link(place, os.readlink(real))
        if not os.path.isfile(real):
            raise call_error(errno.EPERM)
        if not self.is_free(real):
            return self.adopt(place.path, real)  # A real link would change the file's ctime.
        new = place.path if self.is_free(place.path) else self.ledger.private_name(place.path)
        os.link(real, new, src_dir_fd=0)  # The path is absolute. Only with a descriptor does Python follow /proc.
        if new != place.path:
            self.adopt(place.path, new)

    def remove(self, place: Place, is_folder: bool) -> None:
        self._require_removable(place, is_folder)
        self._remove(place)

    def rename(self, source: Place, place: Place, replaces: bool) -> None:
        _, moving = source.existing()
        is_folder, replaced = stat.S_ISDIR(moving.st_mode), status_of(place.real)
        if replaced and not replaces:
            raise call_error(errno.EEXIST)
        if replaced and os.path.samestat(moving, replaced):
            return
        if place.path.startswith(f"{source.path}/"):
            raise call_error(errno.EINVAL)
        self._require_writable_folder(source.path)
        self._require_writable_folder(place.path)
        if replaced:
            self._require_removable(place, is_folder)
        holds_private = is_folder and any(path.startswith(f"{source.path}/") for path in self.view.private)
        if self.is_free(source.path) and self.is_free(place.path) and not holds_private:
            return os.rename(source.path, place.path)
        moved = self._all_in(source.path) if is_folder else [source.path]
        if replaced:
            self._remove(place)
        os.umask(0)  # Folders are made anew, with the modes that they had.
        for path in moved:
            self._move(self.view.at(path), place.path + path.removeprefix(source.path))
        for path in reversed(moved):
            self._vacate(path)

    def for_attributes(self, place: Place) -> str | None:
        """The real path whose mode or times may be set. With None, the call is to do nothing."""
        real, status = place.existing()
        if self.is_free(real):
            return real
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _SMALL_BYTES and os.access(real, os.R_OK)
        return self._own_copy(place.path, real, with_content=True) if is_small else None

    def _own_copy(self, path: str, real: str, with_content: bool) -> str:
        if self.ledger.is_own(real):
            return real
        copy = self._copy(path, real, with_content)
        self.shadowed.add(real)
        # A database and its journal make sense only as they were at one time.
        for sidecar in filter(self.view.is_public, (path + suffix for suffix in _SQLITE_SIDECARS)):
            self.view.put(sidecar, None)
            if os.path.isfile(sidecar):
                self._copy(sidecar, sidecar, with_content=True)
        return copy

    def _copy(self, path: str, real: str, with_content: bool) -> str:
        copy = self.ledger.private_name(path)
        try:
            disks.copy(real, copy, with_content, self._is_cancelled)
        except FileNotFoundError:  # Another program has just removed it.
            open(copy, "w").close()
        except OSError as error:
            raise UsageError(
                f"the script would change {path}, and cannot get a private copy: {error.strerror}. It was stopped"
                " before; let it open that file for reading only, or give it an empty output folder"
            ) from None
        self.view.put(path, copy)
        return copy

    def _is_sidecar(self, path: str) -> bool:
        """The user's programs would take such a file for one of theirs."""
        stems = (path[: match.start()] for match in re.finditer(r"[.-](?=[^/]*$)", path))
        return path.endswith(_SQLITE_SIDECARS) or not self.shadowed.isdisjoint(stems)

    def _make_folder(self, path: str, mode: int) -> None:
        hidden = status_of(path) if self.view.is_public(os.path.dirname(path)) else None
        if hidden and stat.S_ISDIR(hidden.st_mode):
            self.view.make_public(path)  # The script has removed this folder, and all that is in it stays removed.
            self.view.forget_folders()
        else:
            self._make(path, lambda real: os.mkdir(real, mode | stat.S_IRWXU))

    def _make(self, path: str, create: Callable[[str], None]) -> None:
        if self.is_free(path):
            create(path)
        elif self.view.is_public(path):
            self.ledger.make(path, lambda: create(path))
        else:
            real = self.ledger.private_name(path)
            create(real)
            self.view.put(path, real, stat.S_ISDIR(os.lstat(real).st_mode))
        self.view.forget_folders()

    def _all_in(self, folder: str) -> list[str]:
        """A path and all below it, each folder before its entries."""
        paths = [folder]
        for path in paths:
            real, status = self.view.at(path).existing()
            if len(paths) > _MAX_MOVED_FILES or (
                stat.S_ISDIR(status.st_mode) and not os.access(real, os.R_OK | os.X_OK)
            ):
                raise not_in_private(f"rename the folder {folder}, of over {_MAX_MOVED_FILES:,} files or unreadable")
            if stat.S_ISDIR(status.st_mode):
                paths += [f"{path}/{name}" for name, _, _ in self.entries(path)]
        return paths

    def _move(self, source: Place, path: str) -> None:
        real, status = source.existing()
        if stat.S_ISDIR(status.st_mode):
            self._make_folder(path, stat.S_IMODE(status.st_mode))
        elif stat.S_ISLNK(status.st_mode):
            self._make(path, lambda new: os.symlink(os.readlink(real), new))
        elif not stat.S_ISREG(status.st_mode):
            raise not_in_private(f"rename the pipe, socket or device {source.path}")
        elif self.is_free(real) and self.is_free(path):
            shutil.move(real, path)
        elif self.is_free(source.path):
            self.adopt(path, shutil.move(real, self.ledger.private_name(path)))
        else:
            self.adopt(path, real)

    def _remove(self, place: Place) -> None:
        real, status = place.existing()
        if self.ledger.is_own(real) and stat.S_ISREG(status.st_mode):
            # A script that could not finish a file may remove it, and so hide the cause.
            if disks.is_nearly_full(real):
                raise disks.full_disk(os.path.dirname(place.path))
            self.uses.will_leave(real)
            os.unlink(real)
        self._vacate(place.path)

    def _vacate(self, path: str) -> None:
        """Take a name out of the script's view."""
        before = status_of(self.view.at(path).real)
        if before and not stat.S_ISREG(before.st_mode):
            self.view.forget_folders()
        if before and self.is_free(path):
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(before.st_mode) else os.unlink)(path)
        self.ledger.remove(path)
        is_there = self.view.is_public(os.path.dirname(path)) and os.path.lexists(path)
        if is_there and not self.ledger.has_made(path):
            self.shadowed.add(path)
        if is_there or path.endswith(_SQLITE_SIDECARS):
            self.view.put(path, None)
        else:
            self.view.make_public(path)

    def _require_unused(self, place: Place) -> None:
        if status_of(place.real):
            raise call_error(errno.EEXIST)
        self._require_writable_folder(place.path)

    def _require_public(self, place: Place, action: str) -> None:
        if place.is_diverted:
            raise not_in_private(f"{action} {place.path} in the place of a file of yours")

    def _require_writable_folder(self, path: str) -> None:
        folder, _ = self.view.at(os.path.dirname(path)).existing()
        if not os.access(folder, os.W_OK | os.X_OK):
            raise call_error(errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES)

    def _require_removable(self, place: Place, as_folder: bool) -> None:
        _, status = place.existing()
        self._require_writable_folder(place.path)
        if stat.S_ISDIR(status.st_mode) != as_folder:
            raise call_error(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self.entries(place.path):
            raise call_error(errno.ENOTEMPTY)
