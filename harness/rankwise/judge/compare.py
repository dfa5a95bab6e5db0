"""Add up the stats of all ranks' shards, and apply the rule to each tensor."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rankwise.judge.rule import Level, Measure, Precision, has_fill, measure
from rankwise.judge.shard import Key, Place
from rankwise.judge.sums import ErrorSums, Form
from rankwise.judge.yardstick import ShardStats
from rankwise.records.findings import IN_EAGER, Details, Finding, Reason, TensorKind

# A shard or a row is not to blame if its error is below this fraction of the worst one's.
NEGLIGIBLE_FRACTION = 0.01


@dataclass(frozen=True)
class Judgement:
    """One tensor's result over all ranks: its worst replica's measure, and the ranks on which it disagrees."""

    measure: Measure
    ranks: tuple[int, ...]
    # Whether the reference is anything but zero on some rank.
    nonzero: bool = False
    # Whether the error lies in some ranks' shards, and the other shards are right.
    in_some_shards: bool = False

    @property
    def agrees(self) -> bool:
        return self.measure.level == Level.AGREES

    def finding(self, key: Key, reference: str = IN_EAGER) -> Finding:
        return Finding(
            key.kind,
            key.name,
            self.ranks,
            reason=self.measure.reason,
            details=self.measure.details or Details(),
            error=self.measure.error,
            allowed=self.measure.allowed,
            noise=self.measure.noise,
            factor=self.measure.factor,
            reference=reference,
        )


Comparison = dict[Key, Judgement]
# The shards that together make one whole tensor, each with its rank.
_Replica = list[tuple[int, ShardStats]]


def compare(
    stats_by_rank: Sequence[Sequence[ShardStats]],
    precision: Precision | None,
    expected_keys: Iterable[Key] = (),
    least_size: float = 0.0,
    all_shared: bool = False,
) -> Comparison:
    """Judge every tensor. Each replica is judged by itself, so that the healthy ones do not dilute a wrong one.

    Any of `expected_keys` that no rank has is wrong. A tensor that is all noise is measured against `least_size` at
    the least. With `all_shared`, the ranks hold parts of one tensor whatever its kind.
    """
    replicas: dict[Key, list[_Replica]] = {key: [] for key in expected_keys}
    replicas |= _replicas(stats_by_rank, all_shared)
    totals = {key: [_total(each, each is found[0]) for each in found] for key, found in replicas.items()}
    kind_sizes: dict[TensorKind, float] = {}
    for key, own_totals in totals.items():
        ordinary = [sums.without_huge if sums.without_huge and has_fill(sums) else sums for sums in own_totals]
        sizes = [sums.rms(sums.expected_squares) for sums in ordinary]
        kind_sizes[key.kind] = max([kind_sizes.get(key.kind, least_size), *sizes])

    comparison: Comparison = {}
    for key, found in replicas.items():
        if found:
            comparison[key] = _judgement(
                found, [measure(sums, precision, kind_sizes[key.kind]) for sums in totals[key]]
            )
        else:
            comparison[key] = Judgement(Measure(Level.WRONG, Reason.ABSENT), tuple(range(len(stats_by_rank))))
    return comparison


def findings_in(comparison: Comparison, reference: str = IN_EAGER) -> list[Finding]:
    """A finding for each tensor that disagrees. `reference` is what their words will call the reference."""
    return [judgement.finding(key, reference) for key, judgement in comparison.items() if not judgement.agrees]


def without_scaling(stats_by_rank: Sequence[Sequence[ShardStats]], scaling: float) -> list[list[ShardStats]]:
    """Take out a scaling that the tensors share, as clipping by a rounded norm gives, from each shard that has it."""

    def corrected(stats: ShardStats) -> ShardStats:
        sums = stats.sums.without_scaling(scaling)
        return replace(stats, sums=sums) if sums.error_squares < stats.sums.error_squares else stats

    return [list(map(corrected, own)) for own in stats_by_rank]


def _replicas(stats_by_rank: Sequence[Sequence[ShardStats]], all_shared: bool) -> dict[Key, list[_Replica]]:
    """Sort the shards into whole tensors: the n-th ranks to hold each box make up the n-th replica."""
    replicas: dict[Key, list[_Replica]] = {}
    holders: Counter[Place] = Counter()
    for rank, own in enumerate(stats_by_rank):
        for stats in own:
            found = replicas.setdefault(stats.key, [])
            is_empty_shard = 0 in stats.box.extent and 0 not in stats.shape
            if not (stats.key.kind.is_shared or all_shared):
                number = len(found)
            elif is_empty_shard:
                number = 0
            else:
                number = holders[stats.key, stats.box]
            holders[stats.key, stats.box] += 1
            if number == len(found):
                found.append([])
            found[number].append((rank, stats))
    return replicas


def _total(replica: _Replica, is_first: bool) -> ErrorSums:
    total: ErrorSums = functools.reduce(operator.add, (stats.sums for _, stats in replica))
    _, first = replica[0]
    needed = math.prod(first.shape)
    if total.form != Form.OTHER and total.elements != needed and (is_first or not first.is_slice):
        return ErrorSums(Form.OTHER, Reason.INCOMPLETE, Details(count=total.elements, total=needed))
    return total


def _judgement(replicas: list[_Replica], measures: list[Measure]) -> Judgement:
    worst = max(measures, key=lambda each: (each.level, each.ratio))
    wrong = [replica for replica, each in zip(replicas, measures, strict=True) if each.level > Level.AGREES]
    holders = {rank for replica in wrong for rank, _ in replica}
    culprits = {rank for replica in wrong for rank in _ranks_with_the_error(replica)}
    return Judgement(
        replace(worst, noisy=any(each.noisy for each in measures)),
        tuple(sorted(culprits)),
        nonzero=any(each.size for each in measures),
        in_some_shards=culprits < holders,
    )


def _ranks_with_the_error(replica: _Replica) -> set[int]:
    shards = [(rank, stats.sums) for rank, stats in replica]
    if any(sums.form != Form.FLOATS or sums.nonfinite_actual or sums.nonfinite_expected for _, sums in shards):
        return {rank for rank, _ in shards}
    errors = [(rank, sums.rms(min(sums.error_squares))) for rank, sums in shards]
    worst = max(error for _, error in errors)
    return {rank for rank, error in errors if error >= NEGLIGIBLE_FRACTION * worst}
