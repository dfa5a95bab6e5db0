"""Find how the command's tensors correspond to the reference's: by a prefix of their names, and by joining slices."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from rankwise.audit.causes import Obstacle
from rankwise.audit.results import CannotCheck, cannot_tell
from rankwise.audit.runs import Alignment, Join
from rankwise.audit.trace.aligned import aligned, placed, reference_name
from rankwise.audit.trace.store import RecordedShard, Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.capture.ignore import Ignored
from rankwise.judge.checksum import checksum
from rankwise.records.findings import TensorKind

_SHOWN_NAMES = 3
# One projection, a fused pair such as a gate's, and fused queries, keys and values.
_FUSED_PARTS = (1, 2, 3)


def find_alignment(subject: Trace, reference: Trace, ignored: Ignored) -> Alignment:
    """Match the two runs' tensors, or raise `CannotCheck` if they do not train the same ones."""
    alignment = _prefixes(subject, reference, ignored)
    renamed = aligned(subject, alignment)
    expected = {shard.key: shard for shard in _starting_weights(reference)}
    reshaped = dict.fromkeys(
        shard.key
        for shard in _starting_weights(renamed)
        if shard.key in expected and shard.shape != expected[shard.key].shape and not ignored.covers(shard.key)
    )
    return replace(alignment, joins=_with_groups_of_siblings([_join(renamed, expected[key]) for key in reshaped]))


def _starting_weights(trace: Trace, only_trained: bool = False) -> list[RecordedShard]:
    starts = [rank.started for rank in trace.ranks.values()]
    shards = [shard for start in starts for shard in (*start.weights, *(() if only_trained else start.others))]
    weights = [shard for shard in shards if shard.key.kind is TensorKind.WEIGHT]
    return [shard for shard in weights if not trace.is_of_other_module(shard.key.name)]


def _prefixes(subject: Trace, reference: Trace, ignored: Ignored) -> Alignment:
    """The prefixes without which each run has every tensor that the other trains."""

    def names(trace: Trace, only_trained: bool) -> set[str]:
        return {shard.key.name for shard in _starting_weights(trace, only_trained) if not ignored.covers(shard.key)}

    own_trained, own_all = names(subject, True), names(subject, False)
    their_trained, their_all = names(reference, True), names(reference, False)
    for own_prefix in _common_prefixes(own_trained):
        for their_prefix in _common_prefixes(their_trained):
            alignment = Alignment(own_prefix, their_prefix)
            trained = {reference_name(name, alignment) for name in own_trained}
            everything = {reference_name(name, alignment) for name in own_all}
            if trained <= their_all and their_trained <= everything:
                return alignment
    only = {"the command": own_trained - their_all, "the reference": their_trained - own_all}
    lacks = [f"only {who} has {', '.join(sorted(names)[:_SHOWN_NAMES])}" for who, names in only.items() if names]
    raise CannotCheck(cannot_tell(Obstacle.OTHER_NAMES, difference="; ".join(lacks)))


def _common_prefixes(names: Iterable[str]) -> list[str]:
    """The prefixes that all names share, from the empty one to the longest, each with its dot."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    return ["".join(f"{part}." for part in common[:length]) for length in range(len(common) + 1)]


def _join(subject: Trace, expected: RecordedShard) -> Join:
    """The slices lie side by side in the order of their ranks. Ranks whose slices are always equal are replicas."""
    key = expected.key
    slices: dict[tuple[str, ...], list[tuple[int, RecordedShard]]] = {}
    for number, rank in subject.ranks.items():
        shards = [*rank.started.weights, *rank.started.others, *rank.weights_after(subject.last_step)]
        if own := [shard for shard in shards if shard.key == key and shard.tensor]:
            slices.setdefault(tuple(each.tensor.checksum for each in own if each.tensor), []).append((number, own[0]))
    shapes = [holders[0][1].shape for holders in slices.values()]
    are_plain = all(shard.is_whole for holders in slices.values() for _, shard in holders)
    dims = [dim for dim in range(len(expected.shape)) if are_plain and _add_up(shapes, dim, expected.shape)]
    if not dims:
        raise CannotCheck(cannot_tell(Obstacle.NO_SLICES, name=key.name, shape=shapes[0], expected=expected.shape))
    offsets = []
    offset = 0
    for holders in slices.values():
        offsets += [(rank, offset) for rank, _ in holders]
        offset += holders[0][1].shape[dims[0]]
    plain = Join(key.name, dims[0], offset, tuple(offsets))
    for groups in _FUSED_PARTS:
        join = replace(plain, groups=groups, is_proven=True)
        if all(shape[join.dim] % groups == 0 for shape in shapes) and expected.is_whole and expected.tensor:
            parts = (part for holders in slices.values() for part in placed(holders[0][1], join, holders[0][0]))
            whole = Tensors(parts).counterpart(expected).values
            if isinstance(whole, torch.Tensor) and checksum(whole) == expected.tensor.checksum:
                return join
    return plain


def _add_up(shapes: Sequence[tuple[int, ...]], dim: int, whole: tuple[int, ...]) -> bool:
    others_fit = all((*shape[:dim], whole[dim], *shape[dim + 1 :]) == whole for shape in shapes)
    has_all_dims = all(len(shape) == len(whole) for shape in shapes)
    return others_fit and has_all_dims and sum(shape[dim] for shape in shapes) == whole[dim]


def _with_groups_of_siblings(joins: Sequence[Join]) -> tuple[Join, ...]:
    """A bias of zeros fits every order, so it takes that of its module's weight."""
    most: dict[str, int] = {}
    for join in joins:
        module = join.name.rpartition(".")[0]
        most[module] = max(most.get(module, 1), join.groups)
    return tuple(replace(join, groups=most[join.name[:-5]]) if join.name.endswith(".bias") else join for join in joins)
