"""Write and read a process's file of events."""

import contextlib
import pickle
from pathlib import Path

from rankwise.audit.trace.events import Event

_NAME = "events"


def write_event(folder: Path, event: Event) -> None:
    with (folder / _NAME).open("ab") as file:
        pickle.dump(event, file)


def read_events(folder: Path) -> list[Event]:
    """The whole ones. The process may have been ended in the middle of the last."""
    events = []
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), (folder / _NAME).open("rb") as file:
        while True:
            events.append(pickle.load(file))
    return events
