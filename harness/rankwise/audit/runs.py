"""The kinds of run that an audit makes, and a run's folder. It imports no torch."""

import os
import pickle
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

# It names the run's folder, in every process of the command.
VARIABLE = "RANKWISE_AUDIT"

RunId = int


class Feature(StrEnum):
    """What a run can switch off."""

    COMPILE = "compile"
    RECOMPUTE = "recomputation"
    RANDOMNESS = "randomness"
    # torch's hooks that approximate DDP's gradients, such as PowerSGD.
    COMPRESSION = "compression"


@dataclass(frozen=True)
class ShortEpoch:
    """A shorter epoch: `dropped` of its `rows`, over all ranks, are left out before the last batch."""

    rows: int
    dropped: int
    # `rows` is known only to within so many, since the last batch may be short.
    slack: int = 0


@dataclass(frozen=True)
class Join:
    """How the ranks' plain slices make up one tensor, of `length` along `dim`."""

    name: str
    dim: int
    length: int
    # Each rank, and where its slice begins.
    offsets: tuple[tuple[int, int], ...]
    # A fused projection, such as that of queries, keys and values, has so many parts that are each sliced.
    groups: int = 1
    # Whether the starting weights, joined in this way, are the reference's.
    is_proven: bool = False


@dataclass(frozen=True)
class Alignment:
    """What it takes to see the command's tensors as the reference has them."""

    # A prefix of every name that only the command has, and one that only the reference has.
    own_prefix: str = ""
    reference_prefix: str = ""
    joins: tuple[Join, ...] = ()
    # The parameters whose gradients the optimizer reduces itself. Only their updates can be compared.
    unreduced: frozenset[str] = frozenset()


@dataclass(frozen=True)
class AsReference:
    """How the command of `--against` follows the audited one: by whole tensors, and not rank by rank."""

    alignment: Alignment = Alignment()
    # For each of its ranks, which part of the global batch it takes. Without this, only a lone rank replays.
    parts: tuple[int, ...] = ()
    one_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A command as it is launched. A rerun inherits these fields, and its class says what it is for."""

    command: tuple[str, ...] = ()
    name: str = field(default="as given", compare=False)
    # None for as many as the disk budget allows.
    steps: int | None = None
    disable: frozenset[Feature] = frozenset()
    cut: ShortEpoch | None = None
    # Whether the audit has a reference, which takes some more recording.
    has_reference: bool = False
    as_reference: AsReference | None = None
    # Whether it starts with what the first run's ranks have left in the compile cache.
    is_second_launch: bool = False
    keeps_gradients: ClassVar[bool] = False

    @property
    def alignment(self) -> Alignment:
        return (self.as_reference or AsReference()).alignment


@dataclass(frozen=True, kw_only=True)
class First(RunSpec):
    """The run that is audited. It keeps its rows, gradients and weights."""

    # Whether to stop early if the epoch is too long to be seen, so that another run can cut it.
    scouts: bool = False
    keeps_gradients = True


@dataclass(frozen=True, kw_only=True)
class Rerun(RunSpec):
    """Each step starts from the followed run's weights, trains on its rows, and takes its gradients."""

    follows: RunId


class Compared(Rerun):
    """A rerun to compare with: a feature switched off, the reference, or a second launch. It judges updates too."""

    keeps_gradients = True


@dataclass(frozen=True, kw_only=True)
class Noise(Rerun):
    """On weights that are moved by one rounding error."""

    low_precision: bool
    keeps_gradients = True


@dataclass(frozen=True, kw_only=True)
class Confirm(Rerun):
    """On weights that are nudged for one round of confirmation. Round 0 runs the same numbers again."""

    round: int
    low_precision: bool
    # The only gradients whose values are kept, each by its step and name.
    only: frozenset[tuple[int, str]]
    keeps_gradients = True


@dataclass(frozen=True, kw_only=True)
class Tapped(Rerun):
    """A rerun that records the inputs and outputs of every module, or of the compiled ones, in its last step."""

    compiled_only: bool = False


class Flow(Rerun):
    """A rerun that finds the parameters which compute on activations that the ranks exchange."""


class Save(Rerun):
    """A rerun that stops before its last step and records its state. The script's files stay for the next run."""


@dataclass(frozen=True, kw_only=True)
class Resume(RunSpec):
    """A run that starts on the files of a `Save`, and records the state before its first step."""

    save: RunId


class Run:
    """A spec, and the folder in which its processes leave their records."""

    def __init__(self, spec: RunSpec, folder: Path) -> None:
        self.spec = spec
        self.folder = folder
        self.log = folder / "output.log"
        self.tensors = folder / "tensors"
        # It has a folder for each rank, with that rank's graph cache.
        self.graphs = folder / "graphs"
        # The folder with what this run follows.
        self.lead = folder / "lead"
        # A file to remove when the disk is full, which makes room for the message that says so.
        self.reserve = folder / "reserve"

    def graphs_of(self, other: RunId) -> Path:
        return self.folder.with_name(f"run{other}") / self.graphs.name

    def own_folder(self) -> Path:
        folder = self.folder / str(os.getpid())
        folder.mkdir(exist_ok=True)
        return folder

    def create(self) -> None:
        self.tensors.mkdir(parents=True)
        self.reserve.write_bytes(bytes(1 << 16))
        (self.folder / "spec").write_bytes(pickle.dumps(self.spec))

    @classmethod
    def of_this_process(cls) -> "Run":
        folder = Path(os.environ[VARIABLE])
        return cls(pickle.loads((folder / "spec").read_bytes()), folder)
