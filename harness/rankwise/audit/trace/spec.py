"""A `RunSpec`: one way to run a command. It imports no torch."""

import os
import pickle
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path

# It names the run's folder, in every process of the command.
VARIABLE = "RANKWISE_AUDIT"
# The range of a default audit's steps.
MIN_STEPS, DEFAULT_STEPS = 3, 50

RunId = int


class Feature(StrEnum):
    """What a run can switch off."""

    COMPILE = "compile"
    RECOMPUTE = "recomputation"
    RANDOMNESS = "randomness"
    # torch's hooks that approximate DDP's gradients, such as PowerSGD.
    COMPRESSION = "compression"


class Focus(Enum):
    """What a run records besides its rows and its learning rates."""

    # Gradients and weights, at every step.
    TRAINING = auto()
    # Which parameters compute on activations that the ranks exchange.
    DATA_FLOW = auto()
    # The inputs and outputs of every module, or of the compiled ones, in the last step.
    MODULES = auto()
    COMPILED_MODULES = auto()
    # The state before the last step, which is not taken. The script's files stay for the next run.
    SAVE = auto()
    # The state before the first step, and the weights after each. The run starts on the files of a `SAVE` run.
    RESUME = auto()


@dataclass(frozen=True)
class Cut:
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


@dataclass(frozen=True)
class RunSpec:
    """The runner runs equal specs only once."""

    command: tuple[str, ...]
    name: str = field(default="as given", compare=False)
    # None for as many as the disk budget allows.
    steps: int | None = None
    focus: Focus = Focus.TRAINING
    disable: frozenset[Feature] = frozenset()
    # Each step starts from that run's weights, trains on its rows, and takes its gradients.
    follows: RunId | None = None
    # Whether the audit has a reference, which takes some more recording.
    has_reference: bool = False
    cut: Cut | None = None
    # Whether to stop early if the epoch is too long to be seen, so that another run can cut it.
    scouts: bool = False

    # The reference follows whole tensors. In any other run, each rank follows itself.
    is_reference: bool = False
    alignment: Alignment = Alignment()
    # For each rank of a reference, which part of the global batch it takes. Without this, only a lone rank replays.
    parts: tuple[int, ...] = ()
    one_gpu: bool = False

    # Move the weights by one rounding error, to measure the noise.
    measures_noise: bool = False
    # Above 0, nudge the weights for that round of confirmation.
    round: int = 0
    low_precision: bool = False
    # Start with what the ranks of the followed run have left in the compile cache.
    is_second_launch: bool = False
    # So that the same numbers can really be run again.
    repeat: int = 0
    # If given, the only gradients whose values are kept, each by its step and name.
    only: frozenset[tuple[int, str]] | None = None

    @property
    def is_nudged(self) -> bool:
        return self.measures_noise or self.round > 0


@dataclass(frozen=True)
class Run:
    """A spec, and the folder in which its processes leave their records."""

    spec: RunSpec
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def tensors(self) -> Path:
        return self.folder / "tensors"

    @property
    def graphs(self) -> Path:
        """It has a folder for each rank, with that rank's graph cache."""
        return self.folder / "graphs"

    def other(self, number: RunId) -> "Run":
        return Run(self.spec, self.folder.with_name(f"run{number}"))

    @property
    def lead(self) -> Path:
        """The folder with what this run follows."""
        return self.folder / "lead"

    @property
    def reserve(self) -> Path:
        """A file to remove when the disk is full, which makes room for the message that says so."""
        return self.folder / "reserve"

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
