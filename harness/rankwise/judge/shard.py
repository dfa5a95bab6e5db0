"""A shard: one rank's part of a named tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rankwise.records.findings import TensorKind


@dataclass(frozen=True)
class Misshapen:
    """Stands for a shard whose shape is not the one that its tensor's placements give it."""

    shape: tuple[int, ...]
    expected: tuple[int, ...]


# A tensor, None for a missing gradient, or the text of a value that is no tensor.
Value = torch.Tensor | Misshapen | str | None
# The value of a key that a run does not have at all.
ABSENT = "absent"


class Key(NamedTuple):
    """The name of a tensor, which is the same in all runs."""

    kind: TensorKind
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()


class Box(NamedTuple):
    """Where a shard lies in its tensor."""

    offset: tuple[int, ...] = ()
    extent: tuple[int, ...] = ()

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.extent, strict=True))


# Shards that have the same place are replicas.
Place = tuple[Key, Box]


@dataclass(frozen=True, eq=False)
class Shard:
    """The `values` that lie at `offset` in a tensor of `shape`. They may be the live tensor's own memory."""

    key: Key
    values: Value
    shape: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()
    # Whether it is from a plain slice. More ranks may hold some of such a tensor's parts than others.
    is_slice: bool = False

    @classmethod
    def whole(cls, key: Key, value: Value) -> "Shard":
        if not isinstance(value, torch.Tensor):
            return cls(key, value)
        return cls(key, value, tuple(value.shape), (0,) * value.ndim)

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.values.shape)) if isinstance(self.values, torch.Tensor) else Box()

    @property
    def place(self) -> Place:
        return self.key, self.box

    def cast_like(self, other: Value) -> "Shard":
        if isinstance(self.values, torch.Tensor) and isinstance(other, torch.Tensor):
            return Shard(self.key, self.values.to(other.dtype), self.shape, self.offset)
        return self

    def counterpart(self, whole: Value) -> "Shard":
        """The same part of another version of the tensor, or all of that if it has no such part."""
        if isinstance(whole, torch.Tensor) and isinstance(self.values, torch.Tensor) and whole.shape == self.shape:
            return Shard(self.key, whole[self.box.slices], self.shape, self.offset)
        return Shard.whole(self.key, whole)

    def counterpart_in(self, tensors: Mapping[Key, Value]) -> "Shard":
        return self.counterpart(tensors.get(self.key, ABSENT))


def chunks(shape: Sequence[int], limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a tensor into runs of at most `limit` elements, in order."""
    row = math.prod(shape[1:])
    if math.prod(shape) <= limit:
        yield ()
    elif row <= limit:
        rows = limit // row
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((index, *rest) for index in range(shape[0]) for rest in chunks(shape[1:], limit))
