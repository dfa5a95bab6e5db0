"""Whole tensors on disk, which ranks fill together and of which each reads only its own slices."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rankwise.judge.checksum import raw_bytes
from rankwise.judge.shard import Key, Misshapen, Place, Shard, Value
from rankwise.parity.scratch import Scratch, mapped, writing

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


class Table(Mapping[Key, Value]):
    """After `complete`, it maps each key to its value for this rank's data, on every disk."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.world = scratch, scratch.world
        self.folder = scratch.new_folder()
        self._index: dict[_Slot, _Stored | Misshapen | str | None] = {}

    @classmethod
    def of_shards(cls, scratch: Scratch, shards: Sequence[Shard]) -> "Table":
        """A collective. Of replicas, it takes the first rank's."""
        table, world = cls(scratch), scratch.world
        boxes = world.everyone([shard.place for shard in shards])
        taken: set[Place] = {box for theirs in boxes[: world.rank] for box in theirs}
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
        """No other rank may put the same box."""
        values = shard.values
        if not isinstance(values, torch.Tensor):
            self._index[self._slot(shard.key)] = values
            return
        stored = self._index[self._slot(shard.key)] = _Stored(self._file(shard.key), shard.shape, values.dtype)
        with writing(), open(self._open(stored), "r+b") as file:
            if shard.shape == values.shape:
                file.write(raw_bytes(values.cpu().contiguous()))
            elif values.numel():
                os.posix_fallocate(file.fileno(), 0, stored.nbytes)  # On a full disk, a mapping would die of SIGBUS.
                mapped(self.folder / stored.file, shard.shape, values.dtype, shared=True)[shard.box.slices] = (
                    values.cpu()
                )

    def add(self, keys: Sequence[Key], tensor: torch.Tensor, weight: float, dtype: torch.dtype) -> None:
        """Add to the sum that these keys share, which any rank may do at any time."""
        stored = _Stored(self._file(keys[0]), tuple(tensor.shape), dtype, is_sum=True)
        self._index.update({self._slot(key): stored for key in keys})
        descriptor = os.open(self.folder / stored.file, os.O_RDWR | os.O_CREAT, 0o600)
        with writing(), open(descriptor, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            total = torch.empty(min(tensor.numel(), _CHUNK), dtype=dtype)
            for part in tensor.reshape(-1).split(_CHUNK):
                so_far, position = total[: part.numel()], file.tell()
                if file.readinto(raw_bytes(so_far)):
                    so_far.add_(part.cpu().to(dtype), alpha=weight)
                else:
                    so_far.copy_(part).mul_(weight)
                file.seek(position)
                file.write(raw_bytes(so_far))

    def declare(self, key: Key) -> None:
        """The key comes next in the order, and is None unless some rank adds to it."""
        slot = self._slot(key)
        self._index[slot] = self._index.pop(slot, None)

    def complete(self) -> "Table":
        """A collective, after which nothing is written."""
        own, self._index = self._index, {}
        for theirs in self.world.everyone(own):
            for slot, entry in theirs.items():
                self._index[slot] = self._index.get(slot) or entry
        if self.scratch.has_several_disks:
            for stored in dict.fromkeys(entry for entry in self._index.values() if isinstance(entry, _Stored)):
                if self.scratch.is_keeper and stored.nbytes:
                    self._join_disks(stored)
            self.world.meet()
        return self

    def _join_disks(self, stored: _Stored) -> None:
        """What no rank of this disk wrote is zero, so a sum over the disks gives the whole tensor."""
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
        """Of the key's tensor for each data rank that has one."""
        entries = (self._index.get((key, data_rank)) for data_rank in range(self.world.layout.data_ranks))
        return [entry.shape for entry in entries if isinstance(entry, _Stored)]

    @property
    def all_keys(self) -> list[Key]:
        return list(dict.fromkeys(key for key, _ in self._index))

    def shards(self) -> list[Shard]:
        """The table as a program's result, with the shared tensors dealt out among the ranks."""
        dealt = set([key for key in self if key.kind.is_shared][self.world.rank :: self.world.size])
        return [Shard.whole(key, self[key]) for key in self if key in dealt or not key.kind.is_shared]

    def discard(self) -> None:
        self.scratch.discard(self.folder)
