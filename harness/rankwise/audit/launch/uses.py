"""Note which files a run writes and reads, so that the audit can find a save and see it loaded."""

import contextlib
import os
import stat
import time
from dataclasses import dataclass, field, replace

from rankwise.audit.trace.files import FileUse

# A data loader's workers pass their batches through such files.
_SHARED_MEMORY = ("/dev/shm/torch_", "/dev/shm/sem.", "/dev/shm/psm_", "/dev/shm/nccl")


@dataclass
class FileUses:
    written: list[FileUse] = field(default_factory=list)
    read: list[FileUse] = field(default_factory=list)
    # The files whose sizes are still to be taken.
    _growing: dict[str, FileUse] = field(default_factory=dict)

    def will_write(self, path: str) -> None:
        if path.startswith(_SHARED_MEMORY):
            return
        self.will_leave(path)
        self._growing[path] = FileUse(path, time.time_ns())

    def will_leave(self, path: str) -> None:
        """Before a file, or a folder of files, is removed, moved or replaced."""
        inside = [each for each in self._growing if each.startswith(f"{path}/")] if os.path.isdir(path) else [path]
        for each in inside:
            if use := self._growing.pop(each, None):
                self.written += _measured(use)

    def will_read(self, path: str) -> None:
        self.read += _measured(FileUse(path, time.time_ns()))

    def finish(self) -> None:
        for path in list(self._growing):
            self.will_leave(path)


def _measured(use: FileUse) -> list[FileUse]:
    """With its size and time, or nothing if it is no regular file."""
    with contextlib.suppress(OSError):
        status = os.stat(use.path)
        if stat.S_ISREG(status.st_mode):
            return [replace(use, size=status.st_size, modified_ns=status.st_mtime_ns)]
    return []
