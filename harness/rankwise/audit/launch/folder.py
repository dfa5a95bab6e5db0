"""An audit's hold on its working folder: one audit at a time, and first the repair of an earlier one that died."""

import errno
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

from rankwise.audit.launch.journal import Began, Journal, read_journal
from rankwise.audit.launch.stores import JOURNAL, Stores, remove_if_empty, sync
from rankwise.audit.launch.undo import Crash, Restored, undo
from rankwise.records.errors import UsageError

# An audit that was just killed is still putting files back.
_LOCK_SECONDS = 5
# A lock does not reach other machines or containers. They go by the journal's time, which a live audit keeps fresh.
_ALIVE_SECONDS = 30
_BUSY = "another audit is running in {}; wait for it to end"


class WorkingFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.stores = path, Stores(path)
        self._lock = _lock(path)
        host, boot = socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.recovered = [self._recover(journal, host, boot) for journal in self.stores.journals()]
        store = self.stores.make(path)
        self.journal = Journal(store / JOURNAL)
        sync(store)
        self.records = os.path.realpath(tempfile.mkdtemp(prefix="rankwise-"))
        self._began = Began(host, boot, self.records)
        self.journal.start_over(self._began)

    def _recover(self, path: Path, host: str, boot: str) -> Restored:
        last_alive = path.stat().st_mtime_ns
        try:
            began = next((record for record in read_journal(path) if isinstance(record, Began)), None)
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"an earlier audit in this folder did not end, and its journal is damaged; take the originals that"
                f" you need from {path.parent}, and remove that folder"
            ) from None
        if began and began.host != host and time.time() - last_alive / 1e9 < _ALIVE_SECONDS:
            raise UsageError(_BUSY.format(f"{self.path}, on {began.host}"))
        journal = Journal(path)
        restored = undo(journal, Crash(last_alive, began is not None and began.boot != boot))
        if began:
            shutil.rmtree(began.records, ignore_errors=True)
        _remove(journal)
        return restored

    def show_life(self) -> None:
        os.utime(self.journal.path)
        self.journal.sync()

    def restore(self) -> Restored:
        """Undo a run."""
        restored = undo(self.journal)
        self.journal.start_over(self._began)
        return restored

    def release(self) -> None:
        """A journal that still lists changes stays, for the next audit."""
        shutil.rmtree(self.records, ignore_errors=True)
        if read_journal(self.journal.path) == [self._began]:
            _remove(self.journal)
        self._lock.close()


def _lock(folder: Path) -> socket.socket:
    """A name in the kernel: it leaves no file, goes with its process, and cannot meet a lock of the script's."""
    status = folder.stat()
    lock = socket.socket(socket.AF_UNIX)
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            lock.bind(f"\0rankwise-audit-{status.st_dev}-{status.st_ino}")
            return lock
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        if time.monotonic() > deadline:
            raise UsageError(_BUSY.format(folder))
        time.sleep(0.05)


def _remove(journal: Journal) -> None:
    journal.remove()
    remove_if_empty(journal.path.parent)
