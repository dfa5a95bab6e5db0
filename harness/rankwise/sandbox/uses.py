"""Note which files a run writes and reads, so that a save can be found, and seen to be loaded."""

import stat
import time
from dataclasses import dataclass, replace

from rankwise.sandbox.view import status_of

# A data loader's workers pass their batches through such files.
_SHARED_MEMORY = ("/dev/shm/torch_", "/dev/shm/sem.", "/dev/shm/psm_", "/dev/shm/nccl")


@dataclass(frozen=True)
class FileUse:
    """A file that the script opened at `at_ns`, to write it anew or to read it."""

    path: str
    at_ns: int
    size: int = 0
    modified_ns: int = 0
    # Where its content lies, until the run's files are discarded.
    real: str = ""


class FileUses:
    """Each method takes a file's `real` path, which a rename by the script does not change."""

    def __init__(self) -> None:
        self.written: list[FileUse] = []
        self.read: list[FileUse] = []
        # The files whose sizes are still to be taken.
        self._growing: dict[str, FileUse] = {}

    def will_write(self, real: str, path: str) -> None:
        if not path.startswith(_SHARED_MEMORY):
            self.will_leave(real)
            self._growing[real] = FileUse(path, time.time_ns())

    def will_leave(self, real: str) -> None:
        if use := self._growing.pop(real, None):
            self.written += _measured(real, use)

    def will_read(self, real: str, path: str) -> None:
        self.read += _measured(real, FileUse(path, time.time_ns()))

    def finish(self) -> None:
        for real in list(self._growing):
            self.will_leave(real)


def _measured(real: str, use: FileUse) -> list[FileUse]:
    """A use with its file's size and time, or nothing if that is no regular file."""
    status = status_of(real)
    if status is None or not stat.S_ISREG(status.st_mode):
        return []
    return [replace(use, size=status.st_size, modified_ns=status.st_mtime_ns, real=real)]
