"""Audit traces that are built in memory, and a runner that hands them out in place of real runs."""

import functools
import zlib
from dataclasses import dataclass, field, replace

import torch

from rankwise.audit.agent.probes.fingerprints import content_fingerprint, moments, row_fingerprints
from rankwise.audit.api import run_checks
from rankwise.audit.options import AuditOptions, CheckName
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Confirm
from rankwise.audit.trace.events import (
    Activity,
    Argument,
    Features,
    Forward,
    StartingWeights,
    StepBegan,
    Stepped,
    TrainingEnded,
)
from rankwise.audit.trace.store import Store
from rankwise.audit.trace.trace import Rank, Trace
from rankwise.judge.shard import Key, Shard
from rankwise.records.findings import TensorKind

STORE = Store()
NAMES = ("up.weight", "down.weight")


@functools.cache
def noise(*seed, shape=(8, 6)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode())))


def recorded(kind, name, values):
    return STORE.put_shard(Shard.whole(Key(kind, name), values))


def forward(batch, **more):
    rows = STORE.put(row_fingerprints(batch))
    argument = Argument(rows, content_fingerprint(batch), bool(batch.isnan().any()), batch[0].numel())
    return Forward("", arguments={"argument 1": argument}, rows=rows, **more)


@dataclass
class Training:
    """Healthy DDP with SGD. A test subclasses it, and overrides what is to go wrong. A reference has one rank."""

    spec: object
    world_size: int = 2
    steps: int = 10
    features: Features = field(default_factory=lambda: Features(torch="2.13.0", wrappers=frozenset({"DDP"})))
    trace_options = {}  # noqa: RUF012

    @property
    def ranks(self):
        return range(1 if self.spec.as_reference else self.world_size)

    @property
    def round(self):
        return self.spec.round if isinstance(self.spec, Confirm) else 0

    def names(self, rank):
        return NAMES

    def start(self, rank, name):
        return noise(name)

    def gradient(self, step, rank, name):
        return noise(step, name, self.round)

    def rate(self, step, rank):
        return 0.1

    def weight(self, step, rank, name):
        steps = range(1, step + 1)
        return self.start(rank, name) - sum(self.rate(each, rank) * self.gradient(each, rank, name) for each in steps)

    def batch(self, step, rank):
        return noise("rows", step).chunk(len(self.ranks))[rank]

    def activity(self, step, rank):
        return Activity([forward(self.batch(step, rank))], [1.0])

    def others(self, step, rank):
        return []

    def began(self, step, rank):
        return StepBegan(step, step * 10, self.features, self.others(step, rank), held=frozenset(self.names(rank)))

    def stepped(self, step, rank):
        names = self.names(rank)
        return Stepped(
            step,
            step * 10 + 1,
            self.activity(step, rank),
            [recorded(TensorKind.GRAD, name, self.gradient(step, rank, name)) for name in names],
            [recorded(TensorKind.WEIGHT, name, self.weight(step, rank, name)) for name in names],
            dict.fromkeys(names, self.rate(step, rank)),
        )

    def started(self, rank):
        weights = [recorded(TensorKind.WEIGHT, name, self.start(rank, name)) for name in self.names(rank)]
        sums = {(shard.key, shard.box): moments(shard.tensor.load()) for shard in weights}
        return StartingWeights(weights, self.others(0, rank), frozenset({"<Average>"}), sums)

    def last_events(self, rank):
        return [TrainingEnded(self.features)]

    def trace(self, number):
        last = min(self.spec.steps or self.steps, self.steps)
        ranks = {}
        for rank in self.ranks:
            steps = [
                event for step in range(1, last + 1) for event in (self.began(step, rank), self.stepped(step, rank))
            ]
            ranks[rank] = Rank([self.started(rank), *steps, *self.last_events(rank)])
        return Trace(ranks, last, self.spec, number, **self.trace_options)


class Source:
    def __init__(self, training):
        self.training = training
        self.specs = []
        self.alive = set()
        self.most_alive = 0

    def record(self, spec, leads):
        self.specs.append(spec)
        trace = self.training(spec).trace(len(self.specs))
        if spec.keeps_gradients:
            self.alive.add(trace.id)
            self.most_alive = max(self.most_alive, len(self.alive))
        return trace

    def release(self, run):
        self.alive.discard(run)


def audit(training, only=None, source=None, tell=lambda text: None, **options):
    """The verdict of all checks, or of the named ones."""
    skip = frozenset(CheckName) - {CheckName(name) for name in only or CheckName}
    return run_checks(Runner(AuditOptions(("train",), skip=skip, **options), source or Source(training), tell))


def outcome(training, name, **options):
    """One check's cause if it is a mismatch, or else its result."""
    result = audit(training, [name], **options).checks[name]
    return result.cause or result.result


def with_features(training, **changes):
    training.features = replace(training.features, **changes)
