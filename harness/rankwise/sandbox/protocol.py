"""What a `Sandbox` and its keeper say to each other. The keeper's last word may be an exception."""

from dataclasses import dataclass, field

from rankwise.sandbox.uses import FileUse

# No such file can exist, so opening it for writing succeeds only in a sandbox.
PROBE = "/dev/null/rankwise-sandbox"


@dataclass(frozen=True)
class Ready:
    # An empty folder to which the command may really write. The keeper removes it.
    records: str
    # What a sandbox that was killed in this folder had made, and is now removed.
    left_behind: list[str]


@dataclass(frozen=True)
class Start:
    command: tuple[str, ...]
    environment: dict[str, str]
    log: str
    sees_reads: bool
    allows_network: bool


@dataclass(frozen=True)
class CommandEnded:
    """The command's own process has ended. What it started may go on."""

    status: int


@dataclass(frozen=True)
class End:
    """End the run's processes. The answer is an `Effects`."""


@dataclass(frozen=True)
class Effects:
    """What a run did."""

    written: list[FileUse] = field(default_factory=list)
    read: list[FileUse] = field(default_factory=list)
    # The user's paths at which the script has something else, or nothing.
    shadowed: frozenset[str] = frozenset()
    # The services that it was kept from.
    refused: tuple[str, ...] = ()
    # Why the run does not count, if the sandbox had to stop it, or a disk was full.
    obstacle: str | None = None


@dataclass(frozen=True)
class Discard:
    """Drop the files of all runs since the last time. The answer is a `Discarded`."""


@dataclass(frozen=True)
class Discarded:
    # Every path that the script changed.
    paths: set[str] = field(default_factory=set)
    # New files that stay, since another program has written to them.
    taken_over: list[str] = field(default_factory=list)
