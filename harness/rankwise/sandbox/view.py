"""The files as the script sees them: the real ones, but for the paths that it has in private."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from rankwise.sandbox.caller import call_error

_MAX_LINKS = 40


def status_of(path: str | None) -> os.stat_result | None:
    """An entry's `lstat`, or None if there is no such entry."""
    try:
        return os.lstat(path) if path else None
    except (FileNotFoundError, NotADirectoryError):
        return None


class Place(NamedTuple):
    # The script's name for it, without links.
    path: str
    # Where it really is or would be. None if the script has removed it, or could have it only in private.
    real: str | None
    # Whether the way led over a private path, so that the kernel would end elsewhere.
    is_diverted: bool = False

    def existing(self) -> tuple[str, os.stat_result]:
        if self.real is None:
            raise call_error(errno.ENOENT)
        return self.real, os.lstat(self.real)


class PrivateError(OSError):
    """A path leads nowhere in the script's view, though it may for the kernel."""


class View:
    """A private path stands for a file of the sandbox, for a file of the user's that was renamed, or for nothing."""

    def __init__(self) -> None:
        self.private: dict[str, str | None] = {}
        self._names_in: dict[str, dict[str, None]] = {}
        # A private folder's real path, and the script's name for it. All that is in such a folder is private too.
        self._folders: dict[str, str] = {}
        # How the folders in the script's paths were resolved, which spares a look at each of their parts.
        self._resolved: dict[str, Place] = {}

    def put(self, path: str, real: str | None, is_folder: bool = False) -> None:
        self.private[path] = real
        self._names_in.setdefault(os.path.dirname(path), {})[os.path.basename(path)] = None
        if real and is_folder:
            self._folders[real] = path

    def make_public(self, path: str) -> None:
        if path in self.private:
            del self.private[path], self._names_in[os.path.dirname(path)][os.path.basename(path)]

    def forget_folders(self) -> None:
        """After a folder or a link has come or gone."""
        self._resolved.clear()

    def is_public(self, path: str) -> bool:
        return path not in self.private and os.path.dirname(path) not in self.private

    def has_private_names(self, folder: str) -> bool:
        return bool(self._names_in.get(folder))

    def at(self, path: str) -> Place:
        return Place(path, path) if self.is_public(path) else Place(path, self.private.get(path), True)

    def folder_named(self, real: str) -> str:
        """The script's name for a folder that it has open."""
        return self._folders.get(real, real)

    def entries(self, folder: str) -> Iterator[tuple[str, int, int]]:
        """Each entry's name, inode and `stat.S_IFMT`, which is 0 if not known. The order is the kernel's."""
        names = dict(self._names_in.get(folder, {}))
        with os.scandir(self.at(folder).existing()[0]) as real_entries:
            for entry in real_entries:
                if entry.name not in names:
                    yield entry.name, entry.inode(), _kind_of(entry)
                    continue
                del names[entry.name]
                yield from self._private_entry(folder, entry.name)
        for name in names:
            yield from self._private_entry(folder, name)

    def _private_entry(self, folder: str, name: str) -> Iterator[tuple[str, int, int]]:
        if status := status_of(self.private[os.path.join(folder, name)]):
            yield name, status.st_ino, stat.S_IFMT(status.st_mode)

    def resolve_quickly(self, thread: int, text: str, follow: bool) -> Place:
        """Resolve a path for a call that only reads. It misses another program's change to a link on the way."""
        folder_text, _, name = text.rpartition("/")
        if not folder_text or name in ("", ".", "..") or text.startswith(("/proc/", "/dev/")):
            return self.resolve(thread, text, follow)
        folder = self._resolved.get(folder_text)
        if folder is None:
            folder = self._resolved[folder_text] = self.resolve(thread, folder_text, True)
        path = f"{folder.path}/{name}"
        if folder.is_diverted or folder.path == "/" or path in self.private or (follow and os.path.islink(path)):
            return self.resolve(thread, text, follow)
        return Place(path, path)

    def resolve(self, thread: int, text: str, follow: bool) -> Place:
        """Walk an absolute path as the kernel would for that thread. Only its last part may be missing."""
        path, is_diverted, links = "/", False, 0
        parts = _reversed_parts(text)
        try:
            while parts:
                part = parts.pop()
                if path == "/proc" and part in ("self", "thread-self"):
                    part = str(thread)
                place = self.at(os.path.normpath(os.path.join(path, part)))
                is_diverted |= place.is_diverted
                if not parts and not (follow and place.real and os.path.islink(place.real)):
                    return place._replace(is_diverted=is_diverted)
                real, status = place.existing()
                if stat.S_ISDIR(status.st_mode):
                    path = place.path
                    continue
                if not stat.S_ISLNK(status.st_mode):
                    raise call_error(errno.ENOTDIR)
                target = os.readlink(real)
                if not parts and real.startswith("/proc/") and not os.path.exists(os.path.join(path, target)):
                    return Place(real, real, is_diverted)  # An open file that has no name, such as a pipe.
                links += 1
                if links > _MAX_LINKS:
                    raise call_error(errno.ELOOP)
                path = "/" if target.startswith("/") else path
                parts += _reversed_parts(self.folder_named(target))
        except OSError as error:
            raise PrivateError(error.errno, error.strerror) if is_diverted else error from None
        return Place(path, path, is_diverted)


def _reversed_parts(text: str) -> list[str]:
    """A slash at the end asks for a folder, as a dot does."""
    return ["."] * text.endswith("/") + [part for part in reversed(text.split("/")) if part]


def _kind_of(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
