"""Answer the script's stopped system calls: keep what each would destroy, and then let it happen.

Opens, renames and removals are carried out here, one at a time, so that no other rank's call can come between looking
at a file and changing it.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import assert_never

from rankwise.audit.launch import syscalls
from rankwise.audit.launch.caches import Caches
from rankwise.audit.launch.caller import Caller, path_error
from rankwise.audit.launch.journal import Created, status_of
from rankwise.audit.launch.originals import Originals
from rankwise.audit.launch.refusals import refuse_remote_start
from rankwise.audit.launch.seccomp import Listener, Notification
from rankwise.audit.launch.stores import mount_of
from rankwise.audit.launch.uses import FileUses
from rankwise.audit.launch.writers import Kept, Writers
from rankwise.audit.trace.spec import KEEPER_PROBE
from rankwise.records.errors import UsageError

# Of a larger file that is appended to, only the length is kept.
_MAX_COPIED_LOG_BYTES = 16 << 20


class Guard:
    """In its methods, an `OSError` goes to the script as its call's result. A `UsageError` ends the audit."""

    def __init__(
        self, listener: Listener, originals: Originals, writers: Writers, caches: Caches, records: str
    ) -> None:
        self.listener, self.originals, self.writers, self.caches = listener, originals, writers, caches
        self._records = f"{records}/"
        self.uses = FileUses()

    def answer(self, call: Notification) -> None:
        caller = Caller(call.thread)
        try:
            request = syscalls.decode(caller, call)
            result = None if request is None else self._handle(caller, call, request)
        except OSError as error:
            return self.listener.fail(call, error.errno or errno.EIO)
        except UsageError:
            if self.listener.is_waiting(call):  # A caller that was just killed cannot be read either.
                raise
            return None
        if result is None:
            self.listener.let_through(call)
        else:
            self.listener.succeed(call, result)

    def _handle(self, caller: Caller, call: Notification, request: syscalls.Request) -> int | None:
        """The call's result, or None if the kernel is to carry it out."""
        if isinstance(request, syscalls.Execute):
            if os.path.isfile(request.path):
                refuse_remote_start(request.path)
            return None
        if isinstance(request, syscalls.Read):
            if not request.path.startswith("/proc/") and not self._is_free(request.path):
                self.uses.will_read(request.path)
            return None
        if request.path == KEEPER_PROBE:
            return self._hand_over(call, os.open(os.devnull, os.O_WRONLY), os.O_CLOEXEC)
        if isinstance(request, syscalls.Remove) and f"{request.path}/".startswith(self._records):
            return 0  # The script may empty TMPDIR, but the records stay.
        changed = [request.path, *([request.source] if isinstance(request, syscalls.Rename) else [])]
        if all(map(self._is_free, changed)):
            return None
        caller.require_same_identity()
        with _keeping(request.path):
            self.writers.catch_up()
        match request:
            case syscalls.ChangeContent() | syscalls.ChangeTimes() | syscalls.ChangeAttributes():
                self._before_change(request)
            case _ if any(map(self.originals.is_in_a_store, changed)):
                if not isinstance(request, syscalls.Remove):
                    raise path_error(errno.EPERM)
                return 0  # A script that empties the folder in which a store lies need not fail for that.
            case syscalls.Open():
                if _writes(request.flags) and not request.flags & os.O_APPEND:
                    self.uses.will_write(request.path)
                return self._open(caller, call, request)
            case syscalls.Remove():
                self.uses.will_leave(request.path)
                self._remove(request)
                return 0
            case syscalls.Rename():
                self.uses.will_leave(request.source)
                self.uses.will_leave(request.path)
                self._rename(request)
                return 0
            case syscalls.Make() | syscalls.Link():
                self._before_making(request)
            case _:
                assert_never(request)
        return None

    def _is_free(self, path: str) -> bool:
        """Whether the script may change it for good."""
        if path.startswith("/proc/"):
            return self._named(path) == path
        if path.startswith(("/sys/", self._records)) or path == os.devnull:
            return True
        return not self.originals.has_step_for(path) and self.caches.may_change(path)

    def _named(self, path: str) -> str:
        """An original that was set aside can still be reached through a descriptor, which knows no name for it."""
        if not path.startswith("/proc/"):
            return path
        status = os.stat(path)
        return self.originals.kept_at.get((status.st_dev, status.st_ino), path)

    def _is_scripts(self, status: os.stat_result) -> bool:
        return self.writers.kept(status) is Kept.NOT_NEEDED

    def _open(self, caller: Caller, call: Notification, request: syscalls.Open) -> int | None:
        path, flags = self._named(request.path), request.flags
        status = status_of(path)
        if status is None:
            if not flags & os.O_CREAT:
                raise path_error(errno.ENOENT)
            descriptor = self._create(path, flags, request.mode, caller.umask)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            raise path_error(errno.EEXIST)
        elif not stat.S_ISREG(status.st_mode) or not (_writes(flags) or flags & os.O_TRUNC):
            return None
        elif not os.access(path, os.W_OK):
            os.close(os.open(path, os.O_WRONLY))  # For the right error.
            raise path_error(errno.EACCES)
        elif self._needs_stand_in(path, status, flags):
            descriptor = self._open_stand_in(path, status, flags)
        else:
            descriptor = self._open_in_place(path, status, flags)
        if not request.returns_descriptor:
            os.close(descriptor)
            return 0
        return self._hand_over(call, descriptor, flags)

    def _create(self, path: str, flags: int, mode: int, umask: int) -> int:
        with _keeping(path):
            self.originals.note_created(Created(path, stat.S_IFREG))
        own_umask = os.umask(umask)
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)
        finally:
            os.umask(own_umask)
        try:
            with _keeping(path):
                self.writers.opened(descriptor, path, Kept.NOT_NEEDED, _writes(flags))
        except UsageError:
            os.unlink(path)  # The journal does not know it for the script's.
            raise
        return descriptor

    def _needs_stand_in(self, path: str, status: os.stat_result, flags: int) -> bool:
        """Whether the script gets a new file in the original's place. An empty one stays, since it may be a lock."""
        kept = self.writers.kept(status)
        if not status.st_size or kept >= Kept.CONTENT or self.originals.is_in_a_store(path):
            return False
        is_small_log = _only_appends(flags) and kept is Kept.NOTHING and status.st_size <= _MAX_COPIED_LOG_BYTES
        return bool(flags & os.O_TRUNC or is_small_log) and _may_remove(path, status) and not _is_locked(status)

    def _open_stand_in(self, path: str, status: os.stat_result, flags: int) -> int:
        """A program that has the original open, on any machine, goes on writing to that one."""
        draft = os.path.join(os.path.dirname(path), f".rankwise-draft-{status.st_ino}")
        with _keeping(path):
            descriptor = self._create(draft, flags, stat.S_IMODE(status.st_mode) | stat.S_IWUSR, 0)
            if not flags & os.O_TRUNC:
                with open(path, "rb") as original, open(descriptor, "wb", closefd=False) as copy:
                    shutil.copyfileobj(original, copy)
                os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
                self.writers.catch_up()
            self.originals.set_aside(path, stays=True)
            os.rename(draft, path)
        return descriptor

    def _open_in_place(self, path: str, status: os.stat_result, flags: int) -> int:
        kept = self._keep(path, status, Kept.LENGTH if _only_appends(flags) else Kept.CONTENT)
        with _keeping(path):
            self.writers.will_change(path, kept)
        descriptor = os.open(path, flags & ~os.O_CREAT)
        with _keeping(path):
            self.writers.opened(descriptor, path, kept, _writes(flags))
        return descriptor

    def _hand_over(self, call: Notification, descriptor: int, flags: int) -> int:
        try:
            return self.listener.pass_descriptor(call, descriptor, flags)
        finally:
            os.close(descriptor)

    def _keep(self, path: str, status: os.stat_result, needed: Kept) -> Kept:
        kept = self.writers.kept(status)
        if kept >= needed:
            return kept
        with _keeping(path):
            if needed is Kept.CONTENT and status.st_size:
                self.originals.keep_content(path)
                return Kept.CONTENT
            self.originals.keep_length(path)
        return Kept.LENGTH if status.st_size else Kept.CONTENT

    def _remove(self, request: syscalls.Remove) -> None:
        path, status = request.path, os.lstat(request.path)
        _require_removable(path, status, request.is_folder)
        if self._is_scripts(status):
            return os.unlink(path)
        with _keeping(path):
            self.originals.set_aside(path)

    def _rename(self, request: syscalls.Rename) -> None:
        source, path = request.source, request.path
        moving, replaced = os.lstat(source), status_of(path)
        if replaced and not request.replaces:
            raise path_error(errno.EEXIST)
        if replaced and os.path.samestat(moving, replaced):
            return
        if mount_of(os.path.dirname(source)) != mount_of(os.path.dirname(path)):
            raise path_error(errno.EXDEV)
        if path.startswith(f"{source}/"):
            raise path_error(errno.EINVAL)
        if self.originals.holds_a_store(source):
            raise path_error(errno.EBUSY)
        changes_parent = stat.S_ISDIR(moving.st_mode) and os.path.dirname(source) != os.path.dirname(path)
        if not _may_remove(source, moving) or (changes_parent and not os.access(source, os.W_OK)):
            raise path_error(errno.EACCES)
        if replaced:
            _require_removable(path, replaced, stat.S_ISDIR(moving.st_mode))
        with _keeping(path):
            if replaced and not self._is_scripts(replaced) and not self._is_free(path):
                self.originals.set_aside(path, stays=True)
            if not self._is_scripts(moving):
                self.originals.note_moved(source, path)
            elif not self._is_free(path):
                self.originals.note_created(Created(path, stat.S_IFREG))
        os.rename(source, path)

    def _before_making(self, request: syscalls.Make | syscalls.Link) -> None:
        if status_of(request.path):
            return
        if isinstance(request, syscalls.Make):
            step = Created(request.path, request.kind, request.target)
        else:
            source = os.stat(request.source, follow_symlinks=request.source.startswith("/proc/"))
            inode = None if self._is_scripts(source) else source.st_ino
            step = Created(request.path, stat.S_IFMT(source.st_mode), inode=inode)
        with _keeping(request.path):
            self.originals.note_created(step)

    def _before_change(
        self, request: syscalls.ChangeContent | syscalls.ChangeTimes | syscalls.ChangeAttributes
    ) -> None:
        path = self._named(request.path)
        status = os.lstat(path)
        with _keeping(path):
            if isinstance(request, syscalls.ChangeAttributes):
                if not self._is_scripts(status):
                    self.originals.keep_attributes(path)
            elif stat.S_ISREG(status.st_mode):
                needed = Kept.CONTENT if isinstance(request, syscalls.ChangeContent) else Kept.LENGTH
                self.writers.will_change(path, self._keep(path, status, needed))
            elif isinstance(request, syscalls.ChangeTimes):
                self.originals.keep_time(path)


@contextlib.contextmanager
def _keeping(path: str) -> Iterator[None]:
    """What fails in here is no result of the script's call. That call is never carried out."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot keep {path} safe, so the script was stopped: {error.strerror or error}") from None


def _writes(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY


def _only_appends(flags: int) -> bool:
    """A file that can be read too can be mapped, and changed anywhere."""
    return flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) == os.O_WRONLY | os.O_APPEND


def _is_locked(status: os.stat_result) -> bool:
    """A stand-in would let the script have a lock that another program holds."""
    return status.st_size <= _MAX_COPIED_LOG_BYTES and f":{status.st_ino} " in Path("/proc/locks").read_text()


def _may_remove(path: str, status: os.stat_result) -> bool:
    folder = os.path.dirname(path)
    parent = os.stat(folder)
    if parent.st_mode & stat.S_ISVTX and os.geteuid() not in (0, parent.st_uid, status.st_uid):
        return False
    is_mounted = not stat.S_ISLNK(status.st_mode) and mount_of(path) != mount_of(folder)
    return os.access(folder, os.W_OK) and not is_mounted


def _require_removable(path: str, status: os.stat_result, as_folder: bool) -> None:
    """Raise what the kernel would, since a file that is set aside never gets to it."""
    if not _may_remove(path, status):
        raise path_error(errno.EACCES)
    if stat.S_ISDIR(status.st_mode) != as_folder:
        raise path_error(errno.ENOTDIR if as_folder else errno.EISDIR)
    if as_folder and os.listdir(path):
        raise path_error(errno.ENOTEMPTY)
