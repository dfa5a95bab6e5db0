"""The messages between the three kinds of process: the controller, a parent and a rank."""

import pickle
import signal
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rankwise.ranks.reach import ALL_TESTS, Recording
from rankwise.ranks.variables import Changes, with_changes
from rankwise.records.comm_log import CommLog, CommState
from rankwise.records.simulation import Traits

Backend = Literal["gloo", "nccl", "gloo-cuda", "simulated"]
# A test that passes on a laptop sends CPU tensors, which NCCL cannot. Given a plain "gloo", a mesh would add NCCL.
BACKEND_CONFIGS: dict[Backend, str] = {"gloo": "gloo", "nccl": "cpu:gloo,cuda:nccl", "gloo-cuda": "cpu:gloo,cuda:gloo"}
Stream = Literal["stdout", "stderr", "messages", "stacks"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr", "messages", "stacks")
# For all ranks of a job. "query" asks for their `CommState`, and "inspect" for their stacks.
# "release" lets ranks that have finished exit.
Command = Literal["query", "inspect", "release", "kill"]
INSPECT_SIGNAL = signal.SIGUSR2
# A parent passes a command on to its ranks as one byte.
QUERY_BYTE = b"q"
RELEASE_BYTE = b"r"


@dataclass(frozen=True)
class RankConfig:
    """One rank's settings in a job: its number, its device, and where it meets the other ranks."""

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
    # In a simulation: the ranks that run, or have run before this job.
    simulated: tuple[int, ...] = ()

    @property
    def scratch(self) -> Path:
        """A folder that is removed when the job's ranks have ended, however they did."""
        return Path(self.folder, "scratch")

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


@dataclass(frozen=True)
class ImportState:
    """What the controller's imports have changed since its `Startup`, as far as one job's ranks must have it too."""

    variables: Changes = field(default_factory=dict)
    path: tuple[str, ...] = ()
    # The library modules that the ranks will import, and the file of each.
    libraries: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Startup:
    """The controller's environment, folder and path as it started, before any of the project's code ran in it."""

    environment: dict[str, str]
    directory: str
    path: tuple[str, ...]
    argv: tuple[str, ...]
    # A pickled `rank_context.Entry`.
    entry: bytes
    # Under xdist, the path of the lock whose release ends all ranks.
    keepalive: str | None
    # Set if parents and ranks are to record what they reach.
    recording: Recording | None = None

    def environment_in(self, imports: ImportState) -> dict[str, str]:
        return with_changes(self.environment, imports.variables)

    def path_in(self, imports: ImportState) -> list[str]:
        return list(dict.fromkeys((*imports.path, *self.path)))


@dataclass(frozen=True)
class Debugging:
    """Whether and when a rank opens a debugger's prompt."""

    # The path of the user's terminal, or else why there is none.
    terminal: str | None = None
    why_not: str = "a command has none; call assert_parity in a marked test"
    on_failure: bool = False
    at_start: bool = False


@dataclass(frozen=True)
class Job:
    """A request to a parent: run one task on these ranks."""

    configs: tuple[RankConfig, ...]
    # Pickled, so that nothing of it is imported before the fork.
    task: bytes
    # What the parent imports ahead: see `internals.startup.warm_up`.
    warm: tuple[str, ...]
    # Each rank derives its random states from it.
    seed: int
    # Start the ranks as new interpreters, even if the parent could fork them.
    spawn: bool = False
    # Whether the job's whole folder is to go if the controller dies.
    disposable: bool = False
    imports: ImportState = ImportState()
    # Whether the task is a process of one of torch's test classes. As under torch's harness, it then gets no RANK or
    # like variables, picks its own GPU, and makes and ends its own process group.
    adopted: bool = False
    # A parent that was started for this job takes it as it is.
    is_for_new_parent: bool = False
    debugging: Debugging = Debugging()
    # Whom a record of what its ranks reach counts for.
    reach_label: str = ALL_TESTS


@dataclass(frozen=True)
class RankStart:
    """All that a process needs to become one rank. Its standard output and error are already its own pipes."""

    startup: Startup
    job: Job
    config: RankConfig
    environment: dict[str, str]
    # The file descriptors of its pipes to and from the parent.
    messages: int
    stacks: int
    commands: int
    # Why it is a new interpreter and no fork, unless the job asked for that.
    spawn_reason: str | None = None


# Parent to controller.


@dataclass(frozen=True)
class Started:
    """A parent has forked a rank."""

    rank: int
    pid: int


@dataclass(frozen=True)
class Chunk:
    """Bytes that a rank wrote to one of its streams."""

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
    """A parent refuses a job: it holds a library that the job must not get, or one that read a changed variable."""


Event = Started | Chunk | Exited


# Rank to controller, on the `messages` stream.


@dataclass(frozen=True)
class Joined:
    """The rank is about to run its task. Its timeout starts when all ranks have sent this."""

    torch_path: str
    spawn_reason: str | None


@dataclass(frozen=True)
class TaskMessage:
    """A value that the task sends to the code that started the job."""

    payload: Any


@dataclass(frozen=True)
class FailureReport:
    """The task has failed in this rank."""

    summary: str
    detail: str
    at: float
    payload: Any = None
    # True for an xfail. The other ranks then get all the time that they need to fail in their own way.
    expected: bool = False


@dataclass(frozen=True)
class Skipped:
    """The rank has skipped its test. It will join no more collectives, though it has not failed."""


@dataclass(frozen=True)
class TimeLimit:
    """A limit on the rank's time from now on, within the job's own timeout. None lifts it."""

    seconds: float | None


@dataclass(frozen=True)
class Prompt:
    """What has become of a debugger's prompt. It counts as open while the rank waits for its turn."""

    state: Literal["opened", "closed", "quit"]


@dataclass(frozen=True)
class Finished:
    """The rank has run its task and its exit handlers."""

    comm_log: CommLog
    traits: Traits | None = None


Message = Joined | TaskMessage | FailureReport | Skipped | TimeLimit | Prompt | CommState | Finished

_LENGTH = struct.Struct("!Q")


def frame(message: Message) -> bytes:
    """Encode a message as its length and its pickle."""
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
