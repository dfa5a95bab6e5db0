"""What the launcher and the keeper say to each other. The keeper may answer anything with a `UsageError`."""

from dataclasses import dataclass

from rankwise.audit.launch.undo import Restored


@dataclass(frozen=True)
class Ready:
    # An empty folder for the audit's own files, which the keeper removes.
    records: str
    # What earlier audits in this folder had left undone.
    recovered: list[Restored]


@dataclass(frozen=True)
class Start:
    command: tuple[str, ...]
    environment: dict[str, str]
    log: str
    sees_reads: bool = False


@dataclass(frozen=True)
class Exited:
    """The command's own process has ended. What it started may go on."""

    status: int


@dataclass(frozen=True)
class End:
    """End the run's processes. The answer is a `FileUses`."""


@dataclass(frozen=True)
class Restore:
    """Undo all runs since the last time. The answer is a `Restored`."""
