"""See the command's trace as the reference has it: under its names, and with slices by hand joined."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rankwise.audit.runs import Alignment, Join
from rankwise.audit.trace.events import Event, Finished, Started, StepBegan, Stepped, Taps
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Rank, Trace
from rankwise.judge.shard import Box, Key


def reference_name(name: str, alignment: Alignment) -> str:
    """For a tensor's name and a module's alike."""
    if name.startswith("<") or not f"{name}.".startswith(alignment.own_prefix):
        return name
    return (alignment.reference_prefix + f"{name}.".removeprefix(alignment.own_prefix)).strip(".")


def placed(shard: RecordedShard, join: Join, rank: int) -> list[RecordedShard]:
    """A rank's plain slice, as shards of the joined tensor."""
    if not (stored := shard.tensor):
        return [shard]
    dim = join.dim
    length = shard.shape[dim] // join.groups

    def along(values: Sequence[int], value: int) -> tuple[int, ...]:
        return (*values[:dim], value, *values[dim + 1 :])

    parts = []
    for group in range(join.groups):
        start = (group * join.length + dict(join.offsets)[rank]) // join.groups
        part = stored
        if join.groups > 1:
            squares = stored.squares / join.groups
            part = stored._replace(
                checksum=f"{stored.checksum}/{group}", squares=squares, part=(dim, group * length, length)
            )
        box = Box(along(shard.box.offset, start), along(shard.shape, length))
        parts.append(RecordedShard(shard.key, along(shard.shape, join.length), box, part))
    return parts


def aligned(trace: Trace, alignment: Alignment) -> Trace:
    if alignment == Alignment():
        return trace
    ranks = {number: _Aligner(alignment, number).rank(rank) for number, rank in trace.ranks.items()}
    return replace(trace, ranks=ranks)


class _Aligner:
    def __init__(self, alignment: Alignment, rank: int) -> None:
        self.alignment = alignment
        self.number = rank
        self.joins = {join.name: join for join in alignment.joins}

    def rank(self, rank: Rank) -> Rank:
        return Rank([self._event(event) for event in rank.events])

    def _name(self, name: str) -> str:
        return reference_name(name, self.alignment)

    def _key(self, key: Key) -> Key:
        return Key(key.kind, self._name(key.name))

    def _shards(self, shards: Iterable[RecordedShard]) -> list[RecordedShard]:
        result = []
        for shard in shards:
            renamed = shard._replace(key=self._key(shard.key))
            join = self.joins.get(renamed.key.name)
            result += placed(renamed, join, self.number) if join else [renamed]
        return result

    def _event(self, event: Event) -> Event:
        if isinstance(event, StepBegan | Finished):
            ties = frozenset(tuple(map(self._name, names)) for names in event.features.ties)
            event = replace(event, features=replace(event.features, ties=ties))
        match event:
            case Started():
                moments = {(self._key(key), box): value for (key, box), value in event.moments.items()}
                weights, others = self._shards(event.weights), self._shards(event.others)
                return replace(event, weights=weights, others=others, moments=moments)
            case StepBegan():
                in_eval_mode, modules = (
                    frozenset(map(self._name, each)) for each in (event.in_eval_mode, event.modules)
                )
                return replace(event, others=self._shards(event.others), in_eval_mode=in_eval_mode, modules=modules)
            case Stepped():
                rates = {self._name(name): rate for name, rate in event.rates.items()}
                reduced = (
                    each for each in event.gradients if self._name(each.key.name) not in self.alignment.unreduced
                )
                return replace(event, gradients=self._shards(reduced), weights=self._shards(event.weights), rates=rates)
            case Taps():
                taps = [replace(tap, module=self._name(tap.module)) for tap in event.taps]
                return replace(
                    event, taps=taps, sources={self._name(name): line for name, line in event.sources.items()}
                )
            case _:
                return event


def own_name(name: str, alignment: Alignment) -> str:
    """The command's name for what the reference calls `name`."""
    return reference_name(name, Alignment(alignment.reference_prefix, alignment.own_prefix))
