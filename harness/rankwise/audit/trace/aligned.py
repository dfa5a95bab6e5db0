"""See the command's trace as the reference has it: under its names, and with slices by hand joined."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rankwise.audit.runs import Alignment, Join
from rankwise.audit.trace.events import Event, StartingWeights, StepBegan, Stepped, TappedModules, TrainingEnded
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Rank, Trace
from rankwise.judge.shard import Box, Key


def reference_name(name: str, alignment: Alignment) -> str:
    """What the reference calls a tensor or a module of the command."""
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
    ranks = {number: _aligned_rank(rank, number, alignment) for number, rank in trace.ranks.items()}
    return replace(trace, ranks=ranks)


def _aligned_rank(rank: Rank, number: int, alignment: Alignment) -> Rank:
    joins = {join.name: join for join in alignment.joins}
    rename = functools.partial(reference_name, alignment=alignment)

    def rekey(key: Key) -> Key:
        return Key(key.kind, rename(key.name))

    def align(shards: Iterable[RecordedShard]) -> list[RecordedShard]:
        result = []
        for shard in shards:
            renamed = shard._replace(key=rekey(shard.key))
            join = joins.get(renamed.key.name)
            result += placed(renamed, join, number) if join else [renamed]
        return result

    def aligned_event(event: Event) -> Event:
        if isinstance(event, StepBegan | TrainingEnded):
            ties = frozenset(tuple(map(rename, names)) for names in event.features.ties)
            event = replace(event, features=replace(event.features, ties=ties))
        match event:
            case StartingWeights():
                moments = {(rekey(key), box): value for (key, box), value in event.moments.items()}
                return replace(event, weights=align(event.weights), others=align(event.others), moments=moments)
            case StepBegan():
                in_eval_mode, modules = (frozenset(map(rename, each)) for each in (event.in_eval_mode, event.modules))
                return replace(event, others=align(event.others), in_eval_mode=in_eval_mode, modules=modules)
            case Stepped():
                rates = {rename(name): rate for name, rate in event.rates.items()}
                reduced = (each for each in event.gradients if rename(each.key.name) not in alignment.unreduced)
                return replace(event, gradients=align(reduced), weights=align(event.weights), rates=rates)
            case TappedModules():
                taps = [replace(tap, module=rename(tap.module)) for tap in event.taps]
                return replace(event, taps=taps, sources={rename(name): line for name, line in event.sources.items()})
            case _:
                return event

    return Rank([aligned_event(event) for event in rank.events])


def own_name(name: str, alignment: Alignment) -> str:
    """The command's name for what the reference calls `name`."""
    return reference_name(name, Alignment(alignment.reference_prefix, alignment.own_prefix))
