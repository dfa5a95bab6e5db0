"""Whole tensors on disk, which ranks fill together and of which each reads only its own slices."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rankwise.judge.checksum import raw_bytes
from rankwise.judge.shard import Key, Misshapen, Shard, Value
from rankwise.parity.storage.scratch import Scratch, mapped, writing

# How many elements are added to a file at a time, and how many are sent between disks at a time.
_CHUNK = 1 << 19
_SENT_AT_ONCE = 1 << 24
# A key, and for one that is not shared, the data rank whose value it is.
_Slot = tuple[Key, int | None]


@dataclass(frozen=True)
class _Stored:
    file: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_sum: bool = False

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class TensorTable(Mapping[Key, Value]):
    """Whole tensors in files. After `complete`, it maps each key to its value for this rank's batch, on every disk."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.world = scratch.world
        self.folder = scratch.new_folder()
        self._index: dict[_Slot, _Stored | Misshapen | str | None] = {}

    @classmethod
    def of_shards(cls, scratch: Scratch, shards: Sequence[Shard]) -> "TensorTable":
        """The table that joins all ranks' shards. Of replicas, the first rank's counts. A collective."""
        table = cls(scratch)
        places = scratch.world.all_gather([shard.place for shard in shards])
        taken = {place for theirs in places[: scratch.world.rank] for place in theirs}
        for shard in shards:
            if shard.place not in taken:
                table.put(shard)
        return table.complete()

    def _slot(self, key: Key) -> _Slot:
        return key, None if key.kind.is_shared else self.world.data_rank

    def _file(self, key: Key) -> str:
        return hashlib.sha256(repr(self._slot(key)).encode()).hexdigest()[:24]

    def _open(self, stored: _Stored) -> int:
        descriptor = os.open(self.folder / stored.file, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, stored.nbytes)
        return descriptor

    def put(self, shard: Shard) -> None:
        """Write a shard. No other rank may write the same one."""
        values = shard.values
        if not isinstance(values, torch.Tensor):
            self._index[self._slot(shard.key)] = values
            return
        stored = _Stored(self._file(shard.key), shard.shape, values.dtype)
        self._index[self._slot(shard.key)] = stored
        with writing(), open(self._open(stored), "r+b") as file:
            if shard.shape == values.shape:
                file.write(raw_bytes(values.cpu().contiguous()))
            elif values.numel():
                os.posix_fallocate(file.fileno(), 0, stored.nbytes)  # On a full disk, a mapping would die of SIGBUS.
                whole = mapped(self.folder / stored.file, shard.shape, values.dtype, shared=True)
                whole[shard.box.slices] = values.cpu()

    def add(self, keys: Sequence[Key], tensor: torch.Tensor, weight: float, dtype: torch.dtype) -> None:
        """Add `weight` times the tensor to the sum that these keys share. Any rank may do so at any time."""
        stored = _Stored(self._file(keys[0]), tuple(tensor.shape), dtype, is_sum=True)
        self._index.update({self._slot(key): stored for key in keys})
        descriptor = os.open(self.folder / stored.file, os.O_RDWR | os.O_CREAT, 0o600)
        with writing(), open(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            total = torch.empty(min(tensor.numel(), _CHUNK), dtype=dtype)
            for part in tensor.reshape(-1).split(_CHUNK):
                so_far = total[: part.numel()]
                position = file.tell()
                if file.readinto(raw_bytes(so_far)):
                    so_far.add_(part.cpu().to(dtype), alpha=weight)
                else:
                    so_far.copy_(part).mul_(weight)
                file.seek(position)
                file.write(raw_bytes(so_far))

    def declare(self, key: Key) -> None:
        """Put the key next in the table's order. Its value is None unless some rank adds to it."""
        slot = self._slot(key)
        self._index[slot] = self._index.pop(slot, None)

    def complete(self) -> "TensorTable":
        """Make all that the ranks have written readable on each. A collective, after which nothing is written."""
        indexes = self.world.all_gather(self._index)
        self._index = {}
        for theirs in indexes:
            for slot, entry in theirs.items():
                self._index[slot] = self._index.get(slot) or entry
        if self.scratch.has_several_disks:
            for stored in dict.fromkeys(entry for entry in self._index.values() if isinstance(entry, _Stored)):
                if self.scratch.owns_folder and stored.nbytes:
                    self._join_disks(stored)
            self.world.barrier()
        return self

    def _join_disks(self, stored: _Stored) -> None:
        """Complete a file by summing it over the disks. What no rank of a disk wrote is zero there."""
        with writing(), open(self._open(stored), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, stored.nbytes)
        dtype = stored.dtype if stored.is_sum else torch.uint8
        whole = mapped(self.folder / stored.file, (stored.nbytes // dtype.itemsize,), dtype, shared=True)
        for part in whole.split(_SENT_AT_ONCE):
            self.scratch.sum_over_disks(part)

    def __getitem__(self, key: Key) -> Value:
        entry = self._index[self._slot(key)]
        return mapped(Path(self.folder, entry.file), entry.shape, entry.dtype) if isinstance(entry, _Stored) else entry

    def __iter__(self) -> Iterator[Key]:
        return (key for key, data_rank in self._index if data_rank in (None, self.world.data_rank))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, Key) and self._slot(key) in self._index

    def shapes(self, key: Key) -> list[tuple[int, ...]]:
        """The shape of the key's tensor for each data rank that has one."""
        entries = (self._index.get((key, data_rank)) for data_rank in range(self.world.layout.data_ranks))
        return [entry.shape for entry in entries if isinstance(entry, _Stored)]

    @property
    def all_keys(self) -> list[Key]:
        return list(dict.fromkeys(key for key, _ in self._index))

    def shards(self) -> list[Shard]:
        """This rank's part of the table, for judging it. The shared tensors are dealt out among the ranks."""
        shared = [key for key in self if key.kind.is_shared]
        dealt = set(shared[self.world.rank :: self.world.size])
        return [Shard.whole(key, self[key]) for key in self if key in dealt or not key.kind.is_shared]

    def discard(self) -> None:
        self.scratch.discard(self.folder)
