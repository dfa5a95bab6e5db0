"""What the script's processes tell the launcher while they run. It imports no torch.

Each process has one file for each kind of message, so a later message replaces an earlier one.
"""

import pickle
from dataclasses import dataclass
from typing import TypeVar

from rankwise.audit.runs import Run
from rankwise.records.comm_log import CommState
from rankwise.system.atomic import write_atomically

# While a file of this name is in the run's folder, the processes answer with `Stuck`.
INSPECT = "inspect"


@dataclass(frozen=True)
class TorchImported:
    """The process has imported torch. It may be a launcher, or a data loader's worker."""

    rank: int
    torch: str


@dataclass(frozen=True)
class TrainingProgress:
    """How far a process has come that has made an optimizer or run backward."""

    rank: int
    world_size: int
    has_optimizer: bool = False
    # Whether the model has been called for training, or compiled.
    has_started: bool = False
    steps: int = 0
    # The step at which it will stop, once that is known.
    limit: int | None = None
    backwards: int = 0
    # It grows with every sign of life.
    ticks: int = 0
    # Whether it is compiling, or writing the audit's records.
    is_busy: bool = False
    # Whether it has taken its steps, and waits to be ended.
    is_done: bool = False
    # The exit status, once the script has come to its own end.
    status: int | None = None


@dataclass(frozen=True)
class Raised:
    """An exception that the script did not catch."""

    summary: str
    detail: str
    at: float
    # torch.multiprocessing raises for a child, and says which it was, and how it ended.
    child_rank: int | None = None
    child_status: int | None = None


@dataclass(frozen=True)
class Refusal:
    """The audit cannot follow this script."""

    text: str


@dataclass(frozen=True)
class Broken:
    """The agent itself has failed."""

    summary: str
    detail: str


@dataclass(frozen=True)
class Stuck:
    comm_state: CommState


Message = TorchImported | TrainingProgress | Raised | Refusal | Broken | Stuck
_Kind = TypeVar("_Kind", bound=Message)


def tell(run: Run, message: Message) -> None:
    write_atomically(run.own_folder() / type(message).__name__, pickle.dumps(message))


def messages(run: Run, kind: type[_Kind]) -> dict[int, _Kind]:
    """The latest of one kind, by process id."""
    files = sorted(run.folder.glob(f"[0-9]*/{kind.__name__}"))
    return {int(file.parent.name): pickle.loads(file.read_bytes()) for file in files}
