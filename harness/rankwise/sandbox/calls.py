"""What the sandbox does for each kind of stopped system call."""

import collections
import ctypes
import errno
import itertools
import os
import stat
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.sandbox.caller import CURRENT_FOLDER, Caller, Unreadable, call_error
from rankwise.sandbox.files import Files, not_in_private
from rankwise.sandbox.network import Network, unix_name
from rankwise.sandbox.protocol import PROBE
from rankwise.sandbox.remote import refuse_remote_start
from rankwise.sandbox.seccomp import Listener, Notification
from rankwise.sandbox.view import Place, PrivateError, View, status_of

NO_FOLLOW, REMOVE_FOLDER, FOLLOW, EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_RENAME_NOREPLACE, _SA_RESTART = 1, 0x10000000
_MESSAGE_BYTES, _MAX_MESSAGES, _MAX_RESULT_BYTES = 64, 1024, 1 << 16
_libc = ctypes.CDLL(None, use_errno=True)


class Opened(NamedTuple):
    """A descriptor to hand to the caller."""

    descriptor: int
    flags: int


# With None, the kernel carries out the call.
Result = int | Opened | None


@dataclass
class RunState:
    """What the calls of one run share."""

    listener: Listener
    files: Files
    # None if the script may reach any service.
    network: Network | None
    sees_reads: bool
    # What is left of each listing, by its folder and by the position that marks the descriptor.
    listings: dict[tuple[str, int], collections.deque[bytes]] = field(default_factory=dict)
    marks: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1 << 30))


class SystemCall:
    """One stopped call. The methods take its arguments, and an `OSError` from them is its result."""

    def __init__(self, context: RunState, stopped: Notification) -> None:
        self._context, self._stopped = context, stopped
        self._files, self._view = context.files, context.files.view
        self._caller = Caller(stopped.thread)

    def open(self, folder: int, address: int, flags: int, mode: int) -> Result:
        flags &= 0x7FFFFFFF
        follow = not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
        if not flags & WRITING or flags & (os.O_PATH | os.O_DIRECTORY):  # O_TMPFILE too, whose file has no name.
            return self._open_to_read(folder, address, flags, mode, follow)
        text = self._caller.text(address)
        if text == PROBE:
            return Opened(os.open(os.devnull, os.O_WRONLY), flags)
        if text.startswith(f"{self._files.ledger.records}/") and ".." not in text:
            return None
        if text.endswith("/") and flags & os.O_CREAT:
            self._changed(folder, text.rstrip("/") or text, follow=False)
            raise call_error(errno.EISDIR)
        return self._open_to_write(self._changed(folder, text, follow), flags, mode & 0o7777)

    def _open_to_read(self, folder: int, address: int, flags: int, mode: int, follow: bool) -> Result:
        sees_reads = self._context.sees_reads
        place = self._looked_at(folder, address, follow) if sees_reads or self._view.private else None
        if sees_reads and place and place.real and os.path.isfile(place.real) and not self._files.is_free(place.path):
            self._files.uses.will_read(place.real, place.path)
        if not place or not place.is_diverted:
            return None
        # The kernel hands over no descriptor with O_PATH.
        wanted = flags & (os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC) if flags & os.O_PATH else flags
        return self._opened(place.existing()[0], wanted, mode)

    def _open_to_write(self, place: Place, flags: int, mode: int) -> Result:
        if self._files.is_free(place.path):
            return self._opened(place.path, flags, mode) if place.is_diverted else None
        real = self._files.for_writing(place, flags)
        status = status_of(real)
        if status and not stat.S_ISREG(status.st_mode) and not place.is_diverted:
            return None
        if flags & os.O_ACCMODE and not flags & os.O_APPEND:
            self._files.uses.will_write(real, place.path)
        if status:
            # After a truncation, even of an empty file, ext4 hurries all that follows to the disk.
            flags &= ~(os.O_CREAT | (0 if status.st_size else os.O_TRUNC))
        opened = self._opened(real, flags, mode)
        if not status:
            self._files.adopt(place.path, real)
        return opened

    def _opened(self, real: str, flags: int, mode: int) -> Opened:
        if (status := status_of(real)) and stat.S_ISFIFO(status.st_mode):
            raise not_in_private(f"open the pipe {real} through a link that it has changed")
        return Opened(os.open(real, flags, mode), flags)

    def look(self, at: int, flags: int = 0, result: tuple[int, int] | None = None, name: int | None = None) -> Result:
        """A call that only asks about the path in argument `at`. `result` is its buffer's argument, and the size."""
        arguments = self._stopped.arguments
        if not self._view.private:
            return None
        place = self._looked_at(arguments[0] if at else CURRENT_FOLDER, arguments[at], not flags & NO_FOLLOW)
        if not place or not place.is_diverted:
            return None
        replaced: dict[int, object] = {at: os.fsencode(place.existing()[0])}
        if name is not None:
            replaced[name] = os.fsencode(self._caller.text(arguments[name]))
        if result is None:
            return self._repeat(replaced)
        argument, size = result
        buffer = replaced[argument] = ctypes.create_string_buffer(_MAX_RESULT_BYTES)
        length = self._repeat(replaced)
        # A call either fills a structure, or says how much it has written.
        self._caller.write(arguments[argument], buffer.raw[: size or min(length, arguments[argument + 1])])
        return length

    def list_folder(self, descriptor: int, address: int, size: int) -> Result:
        try:
            folder = self._view.folder_named(self._caller.name_of(descriptor))
        except PermissionError:
            return None
        listings = self._context.listings
        if not self._view.has_private_names(folder) and not self._files.ledger.hides_something_in(folder):
            is_begun = listings and (folder, self._caller.position_and_flags(descriptor)[0]) in listings
            if not is_begun:
                return None
        position, flags = self._caller.position_and_flags(descriptor)
        if position == 0:
            entries = [(".", 1, stat.S_IFDIR), ("..", 1, stat.S_IFDIR), *self._files.entries(folder)]
            position = self._mark(descriptor, flags)
            listings[folder, position] = collections.deque(itertools.starmap(_directory_entry, entries))
        if (left := listings.get((folder, position))) is None:
            return None  # The kernel has begun this listing.
        content = bytearray()
        while left and len(content) + len(left[0]) <= size & 0xFFFFFFFF:
            content += left.popleft()
        self._caller.write(address, bytes(content))
        return len(content)

    def _mark(self, descriptor: int, flags: int) -> int:
        """Exchange a folder's descriptor for one at a position of its own, by which its next calls are known."""
        marked = os.open(self._caller.open_file(descriptor), os.O_RDONLY | os.O_DIRECTORY)
        try:
            position = os.lseek(marked, next(self._context.marks), os.SEEK_SET)
            self._context.listener.pass_descriptor(self._stopped, marked, flags, replaced=descriptor)
        finally:
            os.close(marked)
        return position

    def truncate(self, address: int, length: int) -> Result:
        place = self._changed(CURRENT_FOLDER, self._caller.text(address), follow=True)
        flags = os.O_WRONLY | (0 if length else os.O_TRUNC)
        real = place.path if self._files.is_free(place.path) else self._files.for_writing(place, flags)
        return self._repeat({0: os.fsencode(real)})

    def remove(self, folder: int, address: int, flags: int = 0) -> Result:
        self._files.remove(self._entry(folder, address), bool(flags & REMOVE_FOLDER))
        return 0

    def rename(self, old_folder: int, old: int, new_folder: int, new: int, flags: int = 0) -> Result:
        if flags & 0xFFFFFFFF & ~_RENAME_NOREPLACE:
            raise call_error(errno.EINVAL)  # As on NFS, two names cannot be exchanged in one call.
        source = self._entry(old_folder, old)
        if self._caller.text(new).endswith("/") and not stat.S_ISDIR(source.existing()[1].st_mode):
            raise call_error(errno.ENOTDIR)
        self._files.rename(source, self._entry(new_folder, new), not flags & _RENAME_NOREPLACE)
        return 0

    def make_folder(self, folder: int, address: int, mode: int) -> Result:
        text = self._caller.text(address)
        self._files.make_folder(self._changed(folder, text.rstrip("/") or text, follow=False), mode & 0o7777)
        return 0

    def make_node(self, folder: int, address: int, mode: int) -> Result:
        place, kind = self._changed(folder, self._caller.text(address), follow=False), stat.S_IFMT(mode & 0xFFFF)
        if kind == stat.S_IFIFO:
            self._files.make_pipe(place, mode & 0o7777)
            return 0
        if kind not in (0, stat.S_IFREG):
            raise call_error(errno.EPERM)
        opened = self._open_to_write(place, os.O_CREAT | os.O_EXCL, mode & 0o7777)
        if isinstance(opened, Opened):
            os.close(opened.descriptor)
        return None if opened is None else 0

    def make_link(self, target: int, folder: int, address: int) -> Result:
        self._files.make_link(self._changed(folder, self._caller.text(address), False), self._caller.text(target))
        return 0

    def link(self, old_folder: int, old: int, new_folder: int, new: int, flags: int = 0) -> Result:
        text = self._caller.text(old)
        if not text and flags & EMPTY_PATH:
            text, flags = self._caller.open_file(old_folder), FOLLOW
        source = self._changed(old_folder, text, bool(flags & FOLLOW))
        self._files.link(source, self._changed(new_folder, self._caller.text(new), follow=False))
        return 0

    def set_attributes(self, at: int, flags: int = 0, times: int = 0) -> Result:
        """Set the mode of the path in argument `at`, or with `times`, the size of the next argument, its times."""
        arguments = self._stopped.arguments
        text = self._caller.text(arguments[at]) if arguments[at] else ""
        if at and not text and (not arguments[at] or flags & EMPTY_PATH):
            return self.set_attributes_of_open_file(arguments[0])
        place = self._changed(arguments[0] if at else CURRENT_FOLDER, text, not flags & NO_FOLLOW)
        if not times and self._files.ledger.has_made(place.path) and os.path.isdir(place.existing()[0]):
            os.chmod(place.path, arguments[at + 1] & 0o7777 | stat.S_IRWXU)  # It must stay removable.
            return 0
        if (real := self._files.for_attributes(place)) is None:
            return 0
        replaced: dict[int, object] = {at: os.fsencode(real)}
        if times and arguments[at + 1]:
            replaced[at + 1] = self._caller.read(arguments[at + 1], times)
        return self._repeat(replaced)

    def set_attributes_of_open_file(self, descriptor: int) -> Result:
        name = self._caller.name_of(descriptor)
        return None if self._files.is_free(name if os.path.exists(name) else self._caller.open_file(descriptor)) else 0

    def enter(self, address: int) -> Result:
        place = self._looked_at(CURRENT_FOLDER, address, follow=True)
        if place and place.is_diverted:
            if not stat.S_ISDIR(place.existing()[1].st_mode):
                raise call_error(errno.ENOTDIR)
            self._require_found_by_kernel(CURRENT_FOLDER, address, place.real, "change into")
        return None

    def execute(self, folder: int, address: int) -> Result:
        text = self._absolute(folder, self._caller.text(address) or self._caller.open_file(folder))
        if os.path.isfile(text):
            refuse_remote_start(text)
        place = self._looked_at(folder, address, follow=True) if self._view.private else None
        if place and place.is_diverted:
            if place.real != place.path:
                self._files.will_execute(place)
            self._require_found_by_kernel(folder, address, place.path, "run")
        return None

    def _require_found_by_kernel(self, folder: int, address: int, real: str | None, action: str) -> None:
        """Refuse a private path in a call that the keeper cannot make in the caller's place."""
        text = self._absolute(folder, self._caller.text(address))
        if os.path.realpath(text) != real:
            raise not_in_private(f"{action} {text} after replacing it")

    def bind(self, descriptor: int, address: int, size: int) -> Result:
        name = unix_name(self._address(address, size))
        if name and not name.startswith("\0"):
            self._files.will_bind(self._changed(CURRENT_FOLDER, name, follow=False))
        return self.listen(descriptor)

    def listen(self, descriptor: int) -> Result:
        if self._context.network:
            self._context.network.claim(self._caller, descriptor)
        return None

    def connect(self, descriptor: int, address: int, size: int) -> Result:
        network = self._context.network
        if network is None or not address:
            return None
        content = self._address(address, size)
        name = unix_name(content)
        if not name or name.startswith("\0"):
            network.require_allowed(self._caller, descriptor, content)
            return None
        # The kernel knows nothing of private names, so the real ones count.
        path = View().resolve(self._stopped.thread, self._absolute(CURRENT_FOLDER, name), follow=True).path
        if stat.S_ISSOCK(os.stat(path).st_mode) and not self._files.ledger.has_made(path):
            network.require_allowed_path(path)
        return None

    def send(self, descriptor: int, address: int, count: int = 1) -> Result:
        for number in range(min(count & 0xFFFFFFFF, _MAX_MESSAGES) if self._context.network else 0):
            self.connect(descriptor, *struct.unpack("QI", self._caller.read(address + number * _MESSAGE_BYTES, 12)))
        return None

    def set_handler(self, address: int) -> Result:
        """A signal fails a stopped call with EINTR, which no file call expects, unless its handler restarts calls."""
        try:
            (flags,) = struct.unpack("Q", self._caller.read(address + 8, 8))
            self._caller.write(address + 8, struct.pack("Q", flags | _SA_RESTART))
        except (OSError, Unreadable):
            pass
        return None

    def _address(self, address: int, size: int) -> bytes:
        return self._caller.read(address, min(size & 0xFFFFFFFF, 128))

    def _absolute(self, folder: int, text: str) -> str:
        if not text:
            raise call_error(errno.ENOENT)
        if text.startswith("/"):
            return text
        start = self._caller.name_of(folder)
        if not start.startswith("/"):
            raise call_error(errno.ENOTDIR)
        return f"{self._view.folder_named(start)}/{text}"

    def _looked_at(self, folder: int, address: int, follow: bool) -> Place | None:
        """The place that a call only looks at, or None if the kernel will give the right error."""
        try:
            text = self._absolute(folder, self._caller.text(address))
            if text.startswith(self._files.ledger.records):
                return None
            return self._view.resolve_quickly(self._stopped.thread, text, follow)
        except PrivateError:
            raise
        except (OSError, Unreadable):
            return None

    def _changed(self, folder: int, text: str, follow: bool) -> Place:
        self._caller.take_rights()
        text = self._absolute(folder, text)
        if text.startswith(f"{self._files.ledger.records}/") and ".." not in text:
            return Place(text, text)  # Also if the script has removed TMPDIR.
        return self._view.resolve(self._stopped.thread, text, follow)

    def _entry(self, folder: int, address: int) -> Place:
        """The entry that a call is to move or remove."""
        text = self._caller.text(address)
        if os.path.basename(text.rstrip("/")) in (".", ".."):
            raise call_error(errno.EINVAL)
        place = self._changed(folder, text.rstrip("/") or text, follow=False)
        if text.endswith("/") and (status := status_of(place.real)) and not stat.S_ISDIR(status.st_mode):
            raise call_error(errno.ENOTDIR)
        return place

    def _repeat(self, replaced: dict[int, object]) -> int:
        """Make the same call here, with these arguments in place of those that point into the caller's memory."""
        arguments = [replaced.get(at, ctypes.c_ulong(value)) for at, value in enumerate(self._stopped.arguments)]
        result: int = _libc.syscall(ctypes.c_long(self._stopped.number), *arguments)
        if result < 0:
            raise call_error(ctypes.get_errno())
        return result


def _directory_entry(name: str, inode: int, kind: int) -> bytes:
    """A `linux_dirent64`."""
    text = os.fsencode(name)
    size = (19 + len(text) + 8) // 8 * 8
    return (struct.pack("QqHB", inode or 1, 1, size, kind >> 12) + text).ljust(size, b"\0")
