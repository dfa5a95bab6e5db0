"""What the three process roles say to each other: the controller, the parent and a rank."""

import pickle
import signal
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rankwise.ranks.variables import Changes, with_changes
from rankwise.records.comm_log import CommLog

Backend = Literal["gloo", "nccl", "gloo-cuda"]
# A test that passes on a laptop sends CPU tensors, which NCCL cannot. Given a plain "gloo", a mesh would add NCCL.
BACKEND_CONFIGS: dict[Backend, str] = {"gloo": "gloo", "nccl": "cpu:gloo,cuda:nccl", "gloo-cuda": "cpu:gloo,cuda:gloo"}
Stream = Literal["stdout", "stderr", "messages", "stacks"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr", "messages", "stacks")
# "ask" gets each rank's `CommState`, and "inspect" its stacks as well.
Command = Literal["ask", "inspect", "release", "kill"]
INSPECT_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class RankConfig:
    """One rank's place in a job."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    backend: Backend
    gpu: int | None
    shares_gpu: bool
    one_machine: bool
    folder: str
    timeout: float
    # Host, port and key prefix of torchrun's store. Without it, ranks meet in a file in `folder`.
    store: tuple[str, int, str] | None = None
    hash_seed: int = 0

    @property
    def scratch(self) -> Path:
        """This folder is removed when the job's ranks have ended, however they did."""
        return Path(self.folder, "scratch")

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


@dataclass(frozen=True)
class ImportState:
    """What one job's ranks start with, beyond the controller's `Startup`."""

    variables: Changes = field(default_factory=dict)
    path: tuple[str, ...] = ()
    # The library modules that the ranks will import, and the file of each.
    libraries: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Startup:
    """The controller as it started, before any of the project's code ran in it."""

    environment: dict[str, str]
    directory: str
    path: tuple[str, ...]
    argv: tuple[str, ...]
    # A pickled `interpreter.Entry`.
    entry: bytes
    lifeline: str | None

    def environment_in(self, imports: ImportState) -> dict[str, str]:
        return with_changes(self.environment, imports.variables)

    def path_in(self, imports: ImportState) -> list[str]:
        return list(dict.fromkeys((*imports.path, *self.path)))


@dataclass(frozen=True)
class Job:
    """Controller to parent. The task stays pickled, so that nothing of it is imported before the fork."""

    configs: tuple[RankConfig, ...]
    task: bytes
    warm: tuple[str, ...]
    # Each rank derives its random states from it.
    seed: int
    # Job the ranks as new interpreters, even if the parent could fork them.
    spawn: bool = False
    # Whether the job's whole folder is to go if the controller dies.
    disposable: bool = False
    imports: ImportState = ImportState()
    # Whether ranks get RANK and the other variables of their config. torch's harness gives them none.
    describes_seat: bool = True
    # A parent that was started for this job takes it as it is.
    is_for_new_parent: bool = False


@dataclass(frozen=True)
class RankStart:
    """All that a process needs to be one rank. Its standard output and error are already its own pipes."""

    startup: Startup
    job: Job
    config: RankConfig
    environment: dict[str, str]
    messages: int
    stacks: int
    orders: int
    # Why it is a new interpreter and no fork, unless the job asked for that.
    spawn_reason: str | None = None


# Parent to controller.


@dataclass(frozen=True)
class Started:
    rank: int
    pid: int


@dataclass(frozen=True)
class Chunk:
    rank: int
    stream: Stream
    data: bytes


@dataclass(frozen=True)
class Exited:
    """A rank is gone, with all that it started. `status` is None if its parent died first."""

    rank: int
    status: int | None
    at: float


@dataclass(frozen=True)
class ParentIsStale:
    """The parent holds a library that the job must not get, or one that has read the environment as it no longer is."""


Event = Started | Chunk | Exited


# Rank to controller, on the `messages` stream.


@dataclass(frozen=True)
class Joined:
    torch_path: str
    spawn_reason: str | None


@dataclass(frozen=True)
class TaskMessage:
    payload: Any


@dataclass(frozen=True)
class FailureReport:
    summary: str
    detail: str
    at: float
    payload: Any = None
    # As an xfail is. The other ranks then get all the time that they need to fail in their own way.
    expected: bool = False


@dataclass(frozen=True)
class Skipped:
    """The rank will join no more collectives, though it has not failed."""


@dataclass(frozen=True)
class TimeLimit:
    """From now on the rank may take this long, within the job's own timeout. None lifts the limit."""

    seconds: float | None


@dataclass(frozen=True)
class CommState:
    """The flight recorder's view: collectives still open, the last one that completed, and who is in the open ones."""

    pending: tuple[str, ...]
    last: str | None
    awaited: frozenset[int]
    comm_log: CommLog
    # The file and the line that the main thread is at.
    place: tuple[str, int]


@dataclass(frozen=True)
class Finished:
    comm_log: CommLog


Message = Joined | TaskMessage | FailureReport | Skipped | TimeLimit | CommState | Finished

_LENGTH = struct.Struct("!Q")


def frame(message: Message) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray) -> Iterator[Message]:
    """Take the complete messages off the front of `buffer`. A rank that dies mid-message blocks nobody."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield pickle.loads(body)
