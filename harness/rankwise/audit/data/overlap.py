"""Whether ranks share more rows than chance explains.

Rows that repeat within one rank show how often rows may repeat between ranks. So a data set with duplicates, or
sampling with replacement, raises no alarm.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rankwise.audit.limits import OVERLAP_MULTIPLE, SIGNIFICANCE


@dataclass(frozen=True)
class Overlap:
    """Counts of the pairs of rows within one rank and between two, and of the equal ones among them."""

    pairs_within: int = 0
    pairs_between: int = 0
    equal_within: int = 0
    equal_between: int = 0
    rows: int = 0
    # The rows that some other rank has too.
    shared_rows: int = 0

    @classmethod
    def of(cls, streams: Sequence[torch.Tensor]) -> "Overlap":
        """`streams` has each rank's fingerprints for one epoch."""
        rows = sum(map(len, streams))
        pairs_within = sum(math.comb(len(stream), 2) for stream in streams)
        equal_within = sum(map(_equal_pairs, streams))
        values, counts = torch.cat([stream.unique() for stream in streams]).unique(return_counts=True)
        everything = torch.cat(list(streams))
        return cls(
            pairs_within,
            math.comb(rows, 2) - pairs_within,
            equal_within,
            _equal_pairs(everything) - equal_within,
            rows,
            int(torch.isin(everything, values[counts > 1]).sum()),
        )

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(*(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def is_beyond_chance(self) -> bool:
        if not self.equal_between or not self.pairs_within:
            return False
        is_frequent = self.equal_between / self.pairs_between > OVERLAP_MULTIPLE * self.equal_within / self.pairs_within
        chance_of_between = self.pairs_between / (self.pairs_between + self.pairs_within)
        equal = self.equal_between + self.equal_within
        return is_frequent and is_unlikely(self.equal_between, equal, chance_of_between)


def are_the_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Whether two ranks mostly have the same row in the same place. Each has a tensor of fingerprints for each step."""
    pairs = [(own, other) for own, other in zip(first, second, strict=True) if own.shape == other.shape]
    places = sum(len(own) for own, _ in pairs)
    equal = sum(int((own == other).sum()) for own, other in pairs)
    if 2 * equal <= places:
        return False
    stream = torch.cat(list(first))
    by_duplicates = (_equal_pairs(stream) + 1) / (math.comb(len(stream), 2) + 1)
    # Such as positions, or a prompt that every batch begins with.
    successive = [(own == later).float().mean() for own, later in itertools.pairwise(first) if own.shape == later.shape]
    by_place = float(torch.stack(successive).mean()) if successive else 0.0
    return is_unlikely(equal, places, max(by_duplicates, by_place))


def _equal_pairs(stream: torch.Tensor) -> int:
    counts = stream.unique(return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def is_unlikely(hits: int, trials: int, chance: float, significance: float = SIGNIFICANCE) -> bool:
    """Whether so many hits are beyond chance, by Chernoff's bound on the binomial tail."""
    rate = hits / trials
    if rate <= chance:
        return False
    divergence = rate * math.log(rate / chance)
    if rate < 1:
        divergence += (1 - rate) * math.log((1 - rate) / (1 - chance))
    return trials * divergence > -math.log(significance)
