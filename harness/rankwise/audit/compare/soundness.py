"""Facts about the first run that several checks need."""

from collections.abc import Iterable, Mapping

from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Trace, grouped
from rankwise.judge.replicas import replica_place, unequal_checksums
from rankwise.judge.shard import Key, Place


def is_nonfinite(shard: RecordedShard) -> bool:
    return shard.tensor is not None and not shard.tensor.is_finite


def first_nonfinite_step(trace: Trace) -> int | None:
    """The first step with a gradient or a weight that is not finite, or 0 for the starting weights."""
    if any(is_nonfinite(shard) for rank in trace.ranks.values() for shard in rank.started.weights):
        return 0
    steps = (step for step, _, own in trace.every_step() if any(map(is_nonfinite, (*own.gradients, *own.weights))))
    return next(steps, None)


def unheld_names(trace: Trace) -> dict[str, list[int]]:
    """The parameters that get gradients, and their ranks, where no rank's optimizer ever holds them.

    An optimizer that is sharded by hand holds each parameter on some rank.
    """
    held = {name for _, _, own in trace.every_step() for name in own.began.held}
    return grouped((name, rank) for _, rank, own in trace.every_step() for name in sorted(own.began.unheld - held))


def trained_by_other_means(trace: Trace) -> set[str]:
    """The parameters that get gradients and change, though no torch optimizer holds them."""
    changed = {shard.key.name for step, _, own in trace.every_step() if step > 1 for shard in own.began.others}
    return changed.intersection(unheld_names(trace))


def unequal_replicas(shards_by_rank: Mapping[int, Iterable[RecordedShard]]) -> dict[Key, tuple[int, ...]]:
    """The tensors whose replicas differ, each with the ranks that hold it."""
    checksums: list[dict[Place, str]] = [{} for _ in range(max(shards_by_rank, default=0) + 1)]
    for rank, shards in shards_by_rank.items():
        for shard in shards:
            place = replica_place(shard.key, shard.shape, shard.box)
            checksums[rank][place] = shard.tensor.checksum if shard.tensor else ""
    return {key: judgement.ranks for key, judgement in unequal_checksums(checksums).items()}
