"""A piece: one rank's part of a named tensor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# A tensor, None for a missing gradient, or the text of a value that is no tensor.
Value = torch.Tensor | str | None
ABSENT = "absent"


class Key(NamedTuple):
    kind: str
    name: str

    @property
    def is_gradient(self) -> bool:
        return "grad" in self.kind

    @property
    def is_shared(self) -> bool:
        """Whether it is one tensor for all ranks. Any other kind is another tensor for each rank's data."""
        return self.kind in ("grad", "weight", "update", "saved")

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()


class Box(NamedTuple):
    """Where a piece lies in its tensor. Pieces with equal boxes are replicas."""

    offset: tuple[int, ...] = ()
    extent: tuple[int, ...] = ()

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.extent, strict=True))


@dataclass(frozen=True, eq=False)
class Piece:
    """`values` lie at `offset` in a tensor of `shape`. They may be the live tensor's own memory."""

    key: Key
    values: Value
    shape: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()

    @classmethod
    def whole(cls, key: Key, value: Value) -> "Piece":
        if not isinstance(value, torch.Tensor):
            return cls(key, value)
        return cls(key, value, tuple(value.shape), (0,) * value.ndim)

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.values.shape)) if isinstance(self.values, torch.Tensor) else Box()

    def cast_like(self, other: Value) -> "Piece":
        if isinstance(self.values, torch.Tensor) and isinstance(other, torch.Tensor):
            return Piece(self.key, self.values.to(other.dtype), self.shape, self.offset)
        return self

    def counterpart(self, whole: Value) -> "Piece":
        """The same part of another version of the tensor, or all of it if that has no such part."""
        if isinstance(whole, torch.Tensor) and isinstance(self.values, torch.Tensor) and whole.shape == self.shape:
            return Piece(self.key, whole[self.box.slices], self.shape, self.offset)
        return Piece.whole(self.key, whole)
