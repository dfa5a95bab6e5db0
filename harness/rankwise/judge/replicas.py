"""The check that replicas are equal, bit for bit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch

from rankwise.judge.checksum import checksum
from rankwise.judge.compare import Comparison, Judgement
from rankwise.judge.rule import Level, Measure
from rankwise.judge.shard import Box, Key, Place, Shard
from rankwise.records.findings import Reason


def unequal_replicas(shards_by_rank: Sequence[Sequence[Shard]]) -> Comparison:
    """The tensors whose replicas differ, for shards that are all in this process. It reads only replicated ones."""
    holders = Counter(_place(shard) for shards in shards_by_rank for shard in shards)
    replicated = ([shard for shard in shards if holders[_place(shard)] > 1] for shards in shards_by_rank)
    return unequal_checksums([checksums(shards) for shards in replicated])


def checksums(shards: Iterable[Shard]) -> dict[Place, str]:
    """What one rank contributes to `unequal_checksums`."""
    return {
        _place(shard): checksum(shard.values) if isinstance(shard.values, torch.Tensor) else repr(shard.values)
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


def _place(shard: Shard) -> Place:
    """A whole tensor gets the empty box, as None has: a gradient that one replica lacks is a difference."""
    return shard.key, Box() if shard.box.extent == shard.shape else shard.box
