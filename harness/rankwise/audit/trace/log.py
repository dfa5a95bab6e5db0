"""Write and read a process's file of events."""

import contextlib
import pickle
import weakref
from pathlib import Path

from rankwise.audit.trace.events import Event

_NAME = "events"


class EventLog:
    """One process's events. The file stays open, since each opening waits for the keeper."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / _NAME).open("ab")
        weakref.finalize(self, self._file.close).atexit = False  # The last event is written at exit.

    def write(self, event: Event) -> None:
        self._file.write(pickle.dumps(event))
        self._file.flush()


def read_events(folder: Path) -> list[Event]:
    """The whole ones. The process may have been ended in the middle of the last."""
    events = []
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), (folder / _NAME).open("rb") as file:
        while True:
            events.append(pickle.load(file))
    return events
