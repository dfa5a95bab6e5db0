"""Plain slices: parameters that hold some of the plain model's elements, with nothing that says which.

A slice's *index* has each element's number among all of the plain model's, or -1 for padding.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from rankwise.judge.shard import Box, Key, Shard
from rankwise.records.errors import UsageError

PADDING = -1
# For each of the plain model's parameters, and each of its dimensions, where some rank's box begins or ends.
_Edges = dict[tuple[str, int], set[int]]


class PlainParameter(NamedTuple):
    """A parameter of the plain model, and the number of its first element."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    start: int


@dataclass(frozen=True, eq=False)
class _Piece:
    """A box of a source, and where in a flattened shard its elements lie: evenly spaced, or at any `positions`."""

    source: PlainParameter
    box: Box
    positions: torch.Tensor | None
    first: int = 0
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, source: PlainParameter, box: Box, positions: torch.Tensor) -> "_Piece":
        first = int(positions[(0,) * positions.ndim])
        strides = tuple(
            int(positions.select(dim, min(size - 1, 1)).flatten()[0]) - first for dim, size in enumerate(box.extent)
        )
        expected = torch.tensor(first)
        for size, stride in zip(box.extent, strides, strict=True):
            expected = expected[..., None] + torch.arange(size) * stride
        is_even = min(strides, default=0) >= 0 and torch.equal(expected, positions)
        return cls(source, box, None if is_even else positions.clone(), first, strides)

    def values_in(self, flat: torch.Tensor) -> torch.Tensor:
        if self.positions is not None:
            return flat[self.positions.to(flat.device)]
        return flat.as_strided(self.box.extent, self.strides, flat.storage_offset() + self.first)


def boxes_in(mask: torch.Tensor) -> Iterator[Box]:
    """Boxes that together cover the mask's true elements, each once."""
    if not mask.ndim:
        yield from [Box()] if mask else []
        return
    changes = (mask[1:] != mask[:-1]).reshape(len(mask) - 1, mask[0].numel()).any(1).nonzero().flatten() + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(mask)]):
        for inner in boxes_in(mask[start]):
            yield Box((start, *inner.offset), (stop - start, *inner.extent))


class SliceMap:
    """Turns this rank's shards of slices into shards of the plain model's tensors.

    Call `learn` with a model's weights, and then `placed` with those or their gradients.
    """

    def __init__(self, sources: Sequence[PlainParameter], indices: Iterable[Shard]) -> None:
        """`indices` are this rank's shards of each slice's index."""
        self._sources = sources
        self._starts = [source.start for source in sources]
        self._indices: dict[str, list[Shard]] = defaultdict(list)
        for shard in indices:
            self._indices[shard.key.name].append(shard)
        self._pieces: dict[tuple[str, Box], list[_Piece]] = {}

    def learn(self, weights: Sequence[Shard], all_gather: Callable[[Any], list[Any]]) -> None:
        """A collective. Boxes are cut wherever another rank's end, so that any two are equal or apart."""
        own = [each for each in weights if each.key.name in self._indices]
        if not any(all_gather(any((each.key.name, each.box) not in self._pieces for each in own))):
            return
        edges: _Edges = defaultdict(set)
        for source, positions in (found for shard in own for found in self._positions(shard)):
            for box in boxes_in(positions != PADDING):
                for dim, part in enumerate(box.slices):
                    edges[source.names[0], dim] |= {part.start, part.stop}
        for theirs in all_gather(dict(edges)):
            for place, ends in theirs.items():
                edges[place] |= ends
        for shard in own:
            self._pieces[shard.key.name, shard.box] = [
                _Piece.of(source, part, positions[part.slices])
                for source, positions in self._positions(shard)
                for box in boxes_in(positions != PADDING)
                for part in _cut(box, [edges[source.names[0], dim] for dim in range(len(source.shape))])
            ]

    def placed(self, shards: Iterable[Shard]) -> list[Shard]:
        return [each for shard in shards for each in self._placed(shard)]

    def _placed(self, shard: Shard) -> list[Shard]:
        name = shard.key.name
        if name not in self._indices:
            return [shard]

        def keys_of(source: PlainParameter) -> list[Key]:
            return [Key(shard.key.kind, each) for each in ([name] if name in source.names else source.names)]

        if not isinstance(shard.values, torch.Tensor):
            sources = {piece.source for (own, _), pieces in self._pieces.items() if own == name for piece in pieces}
            return [replace(shard, key=key) for source in sorted(sources) for key in keys_of(source)]
        flat = shard.values.contiguous().view(-1)
        return [
            Shard(key, piece.values_in(flat), piece.source.shape, piece.box.offset, is_slice=True)
            for piece in self._pieces[name, shard.box]
            for key in keys_of(piece.source)
        ]

    def _positions(self, shard: Shard) -> Iterator[tuple[PlainParameter, torch.Tensor]]:
        """For each source of which the shard holds a part: the position in the shard of each of its elements."""
        index = self._index_of(shard).flatten()
        held = (index != PADDING).nonzero().flatten()
        if not len(held):
            return
        numbers = index[held]
        low, high = (bisect.bisect_right(self._starts, int(each)) - 1 for each in numbers.aminmax())
        for source in self._sources[low : high + 1]:
            size = math.prod(source.shape)
            is_own = slice(None) if low == high else (numbers >= source.start) & (numbers < source.start + size)
            if not len(own := held[is_own]):
                continue
            positions = torch.full((size,), PADDING).scatter_(0, numbers[is_own] - source.start, own)
            if int((positions != PADDING).sum()) != len(own):
                raise UsageError(f"{shard.key.name} holds elements of {source.names[0]} twice, which cannot be judged")
            yield source, positions.view(source.shape)

    def _index_of(self, shard: Shard) -> torch.Tensor:
        """FSDP may have cut the shard out of the one that `parallelize` left."""
        if 0 in shard.box.extent:
            return torch.empty(0, dtype=torch.int64)
        for known in self._indices[shard.key.name]:
            inner = Box(tuple(a - b for a, b in zip(shard.offset, known.offset, strict=True)), shard.box.extent)
            assert isinstance(known.values, torch.Tensor)
            if min(inner.offset, default=0) >= 0 and known.values[inner.slices].shape == inner.extent:
                return known.values[inner.slices]
        raise UsageError(f"cannot tell which elements this rank's shard of the slice {shard.key.name} holds")


def _cut(box: Box, edges: Sequence[set[int]]) -> Iterator[Box]:
    ends = (
        sorted(each for each in own if part.start <= each <= part.stop)
        for part, own in zip(box.slices, edges, strict=True)
    )
    for spans in itertools.product(*map(itertools.pairwise, ends)):
        yield Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def changed_names(shapes: Mapping[str, tuple[int, ...]], before: Mapping[str, tuple[int, ...]]) -> frozenset[str]:
    """The parameters that are new or have another shape, or whose container has lost members, such as experts."""
    paths = {".".join(name.split(".")[:depth]) for name in shapes for depth in range(name.count(".") + 2)}
    containers = set()
    for name in before.keys() - shapes.keys():
        parts = name.split(".")
        kept = max(depth for depth in range(len(parts)) if ".".join(parts[:depth]) in paths or not depth)
        containers.add("".join(f"{part}." for part in parts[:kept]))
    return frozenset(name for name in shapes if shapes[name] != before.get(name) or name.startswith((*containers,)))
