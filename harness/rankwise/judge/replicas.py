"""The check that replicas are equal, bit for bit."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from rankwise.judge.checksum import checksum
from rankwise.judge.compare import Comparison, Judgement
from rankwise.judge.rule import Level, Measure
from rankwise.judge.shard import Box, Key, Place, Shard
from rankwise.records.findings import Reason


def checksums(shards: Iterable[Shard]) -> dict[Place, str]:
    """What one rank contributes to `unequal_checksums`."""
    return {
        replica_place(shard.key, shard.shape, shard.box): checksum(shard.values)
        if isinstance(shard.values, torch.Tensor)
        else repr(shard.values)
        for shard in shards
    }


def unequal_checksums(checksums_by_rank: Sequence[Mapping[Place, str]]) -> Comparison:
    """The tensors whose replicas differ, each with all ranks that hold such a replica."""
    holders: dict[Place, dict[int, str]] = {}
    for rank, own in enumerate(checksums_by_rank):
        for place, value in own.items():
            holders.setdefault(place, {})[rank] = value
    ranks: dict[Key, set[int]] = {}
    for (key, _), values in holders.items():
        if len(set(values.values())) > 1:
            ranks.setdefault(key, set()).update(values)
    wrong = Measure(Level.WRONG, Reason.REPLICAS_DIFFER)
    return {key: Judgement(wrong, tuple(sorted(holding))) for key, holding in ranks.items()}


def replica_place(key: Key, shape: tuple[int, ...], box: Box) -> Place:
    """A whole tensor gets the empty box, as None has: a gradient that one replica lacks is a difference."""
    return key, Box() if box.extent == shape else box
