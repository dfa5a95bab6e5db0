"""The events that one rank records, in the order of its work."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from rankwise.audit.trace.store import RecordedShard, Stored
from rankwise.internals.data_flow import DataFlow, Ranks
from rankwise.judge.shard import Box, Key
from rankwise.judge.yardstick import ShardStats

# The states of torch's default generators: the CPU's, and that of the rank's GPU if it has one.
RandomState = tuple[bytes, ...]
# The libraries that draw random numbers.
TORCH, NUMPY, PYTHON = "torch", "NumPy", "Python's random"


class Shuffle(Enum):
    """What a data loader's sampler says of its order."""

    NONE = auto()
    # By a seed of its own, as DistributedSampler does.
    SEEDED = auto()
    # By torch's random state.
    RANDOM = auto()


@dataclass(frozen=True)
class LoaderPass:
    """One iteration over a data loader."""

    number: int
    # How many steps had been taken when it began.
    after_step: int
    # None for an iterable data set.
    dataset_length: int | None = None
    shuffle: Shuffle = Shuffle.NONE
    # The loader's length, if the pass can be cut short.
    cuttable_batches: int | None = None
    is_cut: bool = False
    workers: int = 0
    # Whether gradients were enabled at its first batch.
    with_gradients: bool = True


@dataclass(frozen=True)
class Fetch:
    """One batch from a loader, before it was collated. A fetch of no rows is the end of its pass."""

    loader_pass: LoaderPass
    rows: int
    indices: tuple[int, ...] = ()
    # The pickled samples that the run fetched itself, or None if they cannot be pickled.
    samples: Stored | None = None
    collate_drew: bool = False
    # Whether the run went on with the samples of the run that it follows.
    replayed: bool = False


class Site(NamedTuple):
    """A place in the script that calls one of torch's random functions."""

    function: str
    line: str
    with_gradients: bool
    # The range of `randint`.
    bounds: tuple[int, ...] = ()


@dataclass(frozen=True)
class Draw:
    """What a random function returned outside the model and the loaders."""

    site: Site
    values: Stored
    # The site of the followed run whose values the script got instead.
    replayed_from: Site | None = None

    @property
    def rows(self) -> int:
        return self.values.shape[0] if self.values.shape else 1


@dataclass(frozen=True)
class Argument:
    """One tensor that a model got."""

    # An int64 fingerprint for each row.
    rows: Stored
    # A sum over the elements that ignores their order and any zeros, and so how the ranks split them.
    content: int = 0
    has_nan: bool = False
    # The elements of one row.
    width: int = 0


@dataclass(frozen=True)
class Forward:
    """One call of a model from outside."""

    module: str
    with_gradients: bool = True
    # By their paths, such as `argument 1` or `labels`.
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    # An int64 fingerprint for each row of the batch, over all arguments that have such rows.
    rows: Stored | None = None
    # The loader passes that it was fed from, and the indices of the latest batch.
    passes: tuple[int, ...] = ()
    indices: tuple[int, ...] = ()
    # The state that it began with, if it drew random numbers.
    random_state: RandomState | None = None
    # Without gradients, or of a module that is not trained: a few projections of each row of the output, and its width.
    outputs: Stored | None = None
    width: int = 0


@dataclass
class Activity:
    """What a rank did between two calls of an optimizer."""

    forwards: list[Forward] = field(default_factory=list)
    # One for each backward. None where it did not start from a scalar.
    losses: list[float | None] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    # The generators that drew where replay does not reach, each with a checksum of its state.
    other_draws: dict[str, int] = field(default_factory=dict)

    @property
    def drawn(self) -> set[str]:
        """The checksums of the draws."""
        return {draw.values.checksum for draw in self.draws}

    @classmethod
    def joined(cls, parts: Iterable["Activity"]) -> "Activity":
        whole = cls()
        for part in parts:
            whole.forwards += part.forwards
            whole.losses += part.losses
            whole.fetches += part.fetches
            whole.draws += part.draws
            whole.other_draws |= part.other_draws
        return whole


@dataclass(frozen=True)
class DeclaredInput:
    """What the first tensor that enters a tensor-parallel group is declared to be."""

    ranks: Ranks
    is_replicated: bool
    # Whether it is the model's own input, cut along the batch.
    is_split_batch: bool = False
    # Of this rank's values, unless they were inside compiled code.
    checksum: str | None = None


@dataclass(frozen=True)
class Features:
    """What has been in effect on a rank so far."""

    torch: str = ""
    group_backend: str = ""
    gpus: int = 0
    seed: int = 0
    # Such as DDP, FSDP2 and TP.
    wrappers: frozenset[str] = frozenset()
    # The groups over which parameters are DTensors, other than FSDP's.
    tensor_groups: frozenset[Ranks] = frozenset()
    layouts: tuple[DeclaredInput, ...] = ()
    ties: frozenset[tuple[str, ...]] = frozenset()
    graphs: int = 0
    compile_backends: frozenset[str] = frozenset()
    compiled_modules: tuple[str, ...] = ()
    # The first function of the script's that was compiled, with its `file:line`.
    compiled_function: str = ""
    dynamic_shapes: bool = False
    compiled_calls_bypassed: int = 0
    graph_runs: int = 0
    # What was given to torch.compile and ran in eager, with Dynamo's reason. What hit its limit, with the guard.
    fallbacks: tuple[tuple[str, str], ...] = ()
    recompile_limits: tuple[tuple[str, str], ...] = ()
    recomputations: int = 0
    drew: bool = False
    low_precision: bool = False
    low_precision_reduction: bool = False
    compresses: bool = False
    local_sgd: bool = False
    tf32_switched_off: bool = False
    # The marks of known bugs.
    clues: frozenset[str] = frozenset()


class Moments(NamedTuple):
    """The number of a shard's elements, and the sums of their first, second, third and fourth powers."""

    elements: int
    sums: tuple[float, ...]


@dataclass(frozen=True)
class StartingWeights:
    """The tensors that training starts from, before any are overwritten. A model that comes later has its own."""

    weights: Sequence[RecordedShard] = ()
    # Weights that no optimizer holds, and all buffers.
    others: Sequence[RecordedShard] = ()
    # The names that other modules, such as a moving average, have as their prefix.
    other_modules: frozenset[str] = frozenset()
    moments: Mapping[tuple[Key, Box], Moments] = field(default_factory=dict)
    # Whether no module was called before the first gradients were there.
    is_late: bool = False


@dataclass(frozen=True)
class StepBegan:
    """What holds just before a step's first call of an optimizer."""

    step: int
    at_ns: int = 0
    features: Features = Features()
    # Those of `StartingWeights.others` that have changed since the step before. At the first step, all buffers too.
    others: Sequence[RecordedShard] = ()
    in_eval_mode: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    # The parameters that have a gradient: those that an optimizer holds, and those that none does.
    held: frozenset[str] = frozenset()
    unheld: frozenset[str] = frozenset()
    # The parameters that have stayed behind their master weights since the start.
    stale: frozenset[str] = frozenset()
    # The first few elements of each trained weight, which the script may have averaged since the last step.
    heads: Mapping[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Stepped:
    """One call of an optimizer. A step lasts until some parameter is stepped again."""

    step: int
    at_ns: int = 0
    activity: Activity = field(default_factory=Activity)
    gradients: Sequence[RecordedShard] = ()
    weights: Sequence[RecordedShard] = ()
    rates: Mapping[str, float] = field(default_factory=dict)
    # A checksum of a sample of each state tensor, by the parameter's name and the state's.
    state: Mapping[tuple[str, str], str] = field(default_factory=dict)
    # In a run that follows another: how its update compares with that run's.
    updates: Sequence[ShardStats] = ()
    # How many of the optimizer's trained tensors belong to no module.
    strays: int = 0
    # Whether the optimizer's `zero_grad` came after the last backward.
    zeroed: bool = False
    # Whether a GradScaler skipped the step, and whether this run's own gradients overflowed.
    skipped: bool = False
    overflowed: bool = False
    random_state: RandomState = ()


@dataclass(frozen=True)
class TrainingEnded:
    """The last event of a rank that was not interrupted."""

    features: Features = Features()
    activity: Activity = field(default_factory=Activity)
    # Whether the script came to its own end.
    by_itself: bool = False
    # If it stopped early since its epoch is too long: the steps that it would have taken.
    scouted_for: int = 0


@dataclass(frozen=True)
class State:
    """All that a resume must bring back, just before a step."""

    weights: Sequence[RecordedShard] = ()
    optimizer: Sequence[RecordedShard] = ()
    others: Sequence[RecordedShard] = ()
    # The numbers of the GradScaler that is stepping, such as its scale.
    scaler: Mapping[str, float] = field(default_factory=dict)


class Port(Enum):
    """Where at a module a tensor was seen."""

    INPUT = auto()
    OUTPUT = auto()
    OUTPUT_GRAD = auto()
    INPUT_GRAD = auto()


@dataclass(frozen=True)
class Tap:
    """One tensor at a module, as a set of vectors along its last dimension, so that its split does not matter."""

    module: str
    port: Port
    path: str
    width: int
    # A few projections of each of the longest vectors.
    vectors: Stored
    is_finite: bool = True


@dataclass(frozen=True)
class TappedModules:
    """What the modules got and gave in one step, in order."""

    taps: Sequence[Tap] = ()
    # Each module's `file:line`.
    sources: Mapping[str, str] = field(default_factory=dict)
    # The `Argument.content` of the labels of each call of a loss function.
    labels: Sequence[int] = ()


Event = StartingWeights | StepBegan | Stepped | TrainingEnded | State | DataFlow | TappedModules
