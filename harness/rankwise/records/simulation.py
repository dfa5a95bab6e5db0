"""Which ranks of a simulated job must run, and what may set them apart."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.records.clues import Clue
from rankwise.records.mesh import MeshShape, name_ranks

# On an axis of up to so many ranks, every coordinate runs.
SHORT_AXIS = 8
_SHOWN_CUTS = 2


class Cut(NamedTuple):
    """A dimension of `length` that is sharded over some ranks, as `torch.chunk` does it."""

    axis: str
    ranks: tuple[int, ...]
    length: int

    @property
    def chunk(self) -> int:
        return max(math.ceil(self.length / len(self.ranks)), 1)

    def size_at(self, coordinate: int) -> int:
        return max(min(self.chunk, self.length - self.chunk * coordinate), 0)


@dataclass(frozen=True)
class Traits:
    """What a simulated rank has seen that another may not have."""

    # The uneven cuts of its DTensors, the latest last.
    cuts: tuple[Cut, ...] = ()
    failed_guards: tuple[str, ...] = ()


def first_ranks(shape: MeshShape) -> list[int]:
    """Rank 0, and along each axis from there all others, or on a long axis the last."""
    ranks, stride = {0}, 1
    for _, size in reversed(shape.axes):
        ranks.update(stride * coordinate for coordinate in (range(size) if size <= SHORT_AXIS else [size - 1]))
        stride *= size
    return sorted(ranks)


def further_ranks(cuts: Iterable[Cut], ran: Collection[int]) -> list[int]:
    """The ranks at which one of rank 0's cuts changes its size, unless one that ran has all the same sizes."""
    by_group = defaultdict(list)
    for cut in cuts:
        by_group[cut.ranks].append(cut)
    further: set[int] = set()
    for ranks, own in by_group.items():
        changes = sorted({cut.length // cut.chunk + step for cut in own for step in (0, 1)})
        known = [coordinate for coordinate, rank in enumerate(ranks) if rank in ran]
        first_with: dict[tuple[int, ...], int] = {}
        for coordinate in (*known, *(each for each in changes if each < len(ranks))):
            first_with.setdefault(tuple(cut.size_at(coordinate) for cut in own), ranks[coordinate])
        further.update(first_with.values())
    return sorted(further.difference(ran))


def what_sets_apart(traits: Mapping[int, Traits]) -> list[str]:
    """A line for a guard that failed on only some of these ranks, and for the latest cuts that they have unequal."""
    lines = []
    if anew := _compiled_anew(traits):
        others, guard = name_ranks(traits.keys() - anew), traits[anew[0]].failed_guards[-1]
        lines.append(f"{name_ranks(anew)} compiled anew, while {others} reused a graph; failed guard: {guard}")
    for cut, holders in _unequal_cuts(traits)[:_SHOWN_CUTS]:
        sizes = ", and ".join(f"{size} on {name_ranks(holders[size])}" for size in sorted(holders, reverse=True))
        lines.append(f"a dimension of {cut.length} is sharded on {cut.axis} into {sizes}")
    return lines


def clues_in(traits: Mapping[int, Traits]) -> list[Clue]:
    cuts = _unequal_cuts(traits)
    if cuts and _compiled_anew(traits):
        return [Clue.SOME_REUSED_A_GRAPH]
    return [Clue.EMPTY_SHARD] if any(0 in holders for _, holders in cuts) else []


def _compiled_anew(traits: Mapping[int, Traits]) -> list[int]:
    fewest = min(len(own.failed_guards) for own in traits.values())
    return [rank for rank, own in traits.items() if len(own.failed_guards) > fewest]


def _unequal_cuts(traits: Mapping[int, Traits]) -> list[tuple[Cut, dict[int, list[int]]]]:
    """The latest first, each with the ranks that have each size of shard."""
    unequal = []
    for cut in reversed(traits[min(traits)].cuts):
        holders: dict[int, list[int]] = defaultdict(list)
        for rank in traits.keys() & {*cut.ranks}:
            holders[cut.size_at(cut.ranks.index(rank))].append(rank)
        if len(holders) > 1:
            unequal.append((cut, holders))
    return unequal
