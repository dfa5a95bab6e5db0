"""Recorded tensors. A large one is a file named by its checksum, so replicas take the disk only once."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from rankwise.judge.checksum import checksum, raw_bytes
from rankwise.judge.shard import ABSENT, Box, Key, Misshapen, Shard

# A file each would cost smaller tensors more than their bytes do.
_MAX_INLINE_BYTES = 1 << 13
# float32 sums of so many elements stay accurate.
_CHUNK = 1 << 17


class Stored(NamedTuple):
    """A tensor's summary, and where its values are."""

    checksum: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    # The largest magnitude, which is NaN if any element is.
    largest: float
    squares: float
    # The bytes themselves, the path of their file, or None if only the summary was kept.
    content: bytes | str | None
    # If set, this stands for a part of the content: the dimension, and the start and length along it.
    part: tuple[int, int, int] | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.largest)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> torch.Tensor:
        """The values. A file is mapped, and takes memory only while the tensor lives."""
        assert self.content is not None, "only the summary was kept"
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        memory: bytearray | mmap.mmap
        if isinstance(self.content, bytes):
            memory = bytearray(self.content)
        else:
            with open(self.content, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = torch.frombuffer(memory, dtype=self.dtype).view(self.shape)
        return values.narrow(*self.part) if self.part else values


class RecordedShard(NamedTuple):
    """A `Shard` whose values are stored. `stored` is None for a missing gradient."""

    key: Key
    shape: tuple[int, ...]
    box: Box
    stored: Stored | Misshapen | None

    @property
    def tensor(self) -> Stored | None:
        return self.stored if isinstance(self.stored, Stored) else None

    @property
    def is_kept(self) -> bool:
        """Whether it can be loaded. Otherwise there is only its summary."""
        return self.tensor is None or self.tensor.content is not None

    @property
    def is_whole(self) -> bool:
        return self.box.extent == self.shape

    def load(self) -> Shard:
        values = self.stored.load() if isinstance(self.stored, Stored) else self.stored
        return Shard(self.key, values, self.shape, self.box.offset)


class Store:
    """Where a run puts its tensors. Without a folder, they stay in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def put(self, tensor: torch.Tensor, keep: bool = True) -> Stored:
        values = tensor.detach().cpu().contiguous()
        name = checksum(values)
        largest, squares = _magnitudes(values)
        content = self._write(name, raw_bytes(values)) if keep else None
        return Stored(name, values.dtype, tuple(values.shape), largest, squares, content)

    def put_shard(self, shard: Shard, keep: bool = True) -> RecordedShard:
        assert not isinstance(shard.values, str)
        stored = self.put(shard.values, keep) if isinstance(shard.values, torch.Tensor) else shard.values
        return RecordedShard(shard.key, shard.shape, shard.box, stored)

    def _write(self, name: str, content: memoryview) -> bytes | str:
        if self.folder is None or len(content) <= _MAX_INLINE_BYTES:
            return bytes(content)
        path = self.folder / name
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(content)
        return str(path)


def _magnitudes(values: torch.Tensor) -> tuple[float, float]:
    """The largest magnitude and the sum of squares. Both are 0 for integers."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or not values.numel():
        return 0.0, 0.0
    largest = squares = 0.0
    for chunk in values.view(-1).split(_CHUNK):
        wide = chunk if chunk.dtype == torch.float64 else chunk.float()
        low, high = map(float, torch.aminmax(wide))
        if math.isnan(high):
            return math.nan, math.nan
        largest = max(largest, -low, high)
        squares += float(wide @ wide)
    return largest, squares


class Tensors:
    """Recorded shards, from which any part of a tensor can be read. Of replicas, the first one given counts."""

    def __init__(self, shards: Iterable[RecordedShard]) -> None:
        self.shards: dict[Key, dict[Box, RecordedShard]] = {}
        for shard in shards:
            self.shards.setdefault(shard.key, {}).setdefault(shard.box, shard)

    def __contains__(self, key: Key) -> bool:
        return key in self.shards

    def __iter__(self) -> Iterator[RecordedShard]:
        return (shard for boxes in self.shards.values() for shard in boxes.values())

    def same_place(self, like: Shard | RecordedShard) -> Stored | None:
        """The summary of the shard that lies exactly where `like` does, if there is one."""
        found = self.shards.get(like.key, {}).get(like.box)
        return found.tensor if found and found.shape == like.shape else None

    def counterpart(self, like: Shard | RecordedShard) -> Shard:
        """The part of the tensor that `like` covers. It joins no more than that part."""
        if like.key not in self.shards:
            return Shard(like.key, ABSENT)
        shards = list(self.shards[like.key].values())
        fitting = [shard for shard in shards if shard.tensor and shard.shape == like.shape]
        if not fitting or len(like.box.extent) != len(like.shape):
            return next((shard for shard in shards if shard.tensor), shards[0]).load()
        overlaps = [(shard, overlap) for shard in fitting if (overlap := _overlap(shard.box, like.box))]
        for shard, overlap in overlaps:
            if overlap == like.box:
                return Shard(like.key, _read(shard, overlap), like.shape, like.box.offset)
        assert fitting[0].tensor
        values = torch.zeros(like.box.extent, dtype=fitting[0].tensor.dtype)
        for shard, overlap in reversed(overlaps):
            values[_within(overlap, like.box)] = _read(shard, overlap)
        return Shard(like.key, values, like.shape, like.box.offset)


def _overlap(first: Box, second: Box) -> Box | None:
    starts = [max(own.start, other.start) for own, other in zip(first.slices, second.slices, strict=True)]
    stops = [min(own.stop, other.stop) for own, other in zip(first.slices, second.slices, strict=True)]
    extent = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    return Box(tuple(starts), extent) if all(length > 0 for length in extent) else None


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    offset = tuple(start - origin for start, origin in zip(inner.offset, outer.offset, strict=True))
    return Box(offset, inner.extent).slices


def _read(shard: RecordedShard, box: Box) -> torch.Tensor:
    assert shard.tensor
    return shard.tensor.load()[_within(box, shard.box)]
