"""Apply the rule to all that every rank observed in one turn."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwise.parity.observation import Key, Observation
from rankwise.parity.rule import Level, Measure, Precision, measure, size_of
from rankwise.records.verdict import Finding

_ABSENT = "absent"


@dataclass(frozen=True)
class Judged:
    """A key's worst measure over the ranks, and the ranks on which it does not agree."""

    measure: Measure
    ranks: tuple[int, ...]
    # The reference's size, summed over the ranks.
    size: float

    def finding(self, key: Key) -> Finding:
        m = self.measure
        return Finding(key.kind, key.name, self.ranks, m.error, m.allowed, m.eager, m.words)


Comparison = dict[Key, Judged]


def compare(
    views: Sequence[Observation],
    peers: Sequence[Sequence[Observation]],
    eager: Sequence[Observation],
    exact: Sequence[Observation],
    precision: Precision,
) -> Comparison:
    """Every sequence of observations has one for each rank."""

    @functools.cache
    def kind_size(kind: str) -> float:
        return max((size_of(value) for key, value in eager[0].items() if key.kind == kind), default=0.0)

    measured: dict[tuple[int, ...], Measure] = {}
    comparison: Comparison = {}
    for key in dict.fromkeys(key for observed in (*peers[0], *views) for key in observed):
        by_rank = []
        for rank, view in enumerate(views):
            value, working, truth, *others = (
                observed.get(key, _ABSENT) for observed in (view, eager[rank], exact[rank], *(p[rank] for p in peers))
            )
            identity = tuple(map(id, (value, working, truth, *others)))
            if identity not in measured:
                size = functools.partial(kind_size, key.kind)
                measured[identity] = measure(value, others, working, truth, precision, size, "grad" in key.kind)
            by_rank.append(measured[identity])
        worst = replace(max(by_rank, key=lambda m: (m.level, m.ratio)), noisy=any(m.noisy for m in by_rank))
        ranks = tuple(rank for rank, m in enumerate(by_rank) if m.level > Level.AGREES)
        comparison[key] = Judged(worst, ranks, sum(m.size or 0 for m in by_rank))
    return comparison
