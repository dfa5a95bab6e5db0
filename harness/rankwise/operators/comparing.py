"""Hand a trial's DTensors and plain results to the judge.

`check` takes its noise from a float64 run, and confirms a suspect on nudged numbers. Samples are mostly float64
already, so here the noise comes from nudged inputs, and a suspect counts at once. Fresh ranks must then repeat it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from rankwise.capture.live import shards_of
from rankwise.internals import distributed
from rankwise.judge.baseline import Baseline, ShardStats
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import Key, Shard, Value
from rankwise.operators.plain import Values, as_value
from rankwise.records.findings import Finding

# A tensor that is zero in exact arithmetic is measured against this size. Samples are of order 1.
LEAST_SIZE = 1e-4


def findings_of(stats_by_rank: Sequence[Sequence[ShardStats]]) -> list[Finding]:
    """The wrong tensors of a trial. All ranks work on one sample, and each tensor's dtype gives its limits."""
    return findings_in(compare(stats_by_rank, None, least_size=LEAST_SIZE, all_shared=True))


def local_shards(key: Key, actual: Any, expected: Value) -> list[Shard]:
    """This rank's shards of one result. A collective, if that is a partial sum."""
    # No gradient and a gradient of zeros mean the same.
    if key.kind.is_gradient and actual is None and isinstance(expected, torch.Tensor) and not expected.any():
        actual = expected
    if not isinstance(actual, torch.Tensor):
        return [Shard.whole(key, as_value(actual))]
    if key.kind.is_gradient and expected is None and not distributed.full_tensor(actual).any():
        return [Shard(key, None)]
    if isinstance(expected, torch.Tensor) and actual.shape != expected.shape:
        return [Shard(key, torch.empty(0), tuple(actual.shape), (0,))]  # To gather it could crash.
    return shards_of(key, distributed.local_shard(actual))


def stats_of(shards: list[Shard], expected: Values, nudged: Values, shape_only: Collection[Key]) -> list[ShardStats]:
    """The stats of this rank's shards. Of the keys in `shape_only`, only the shapes and dtypes count."""

    def blanked(key: Key, value: Value) -> Value:
        return torch.zeros_like(value) if key in shape_only and isinstance(value, torch.Tensor) else value

    baseline = Baseline(
        working={key: blanked(key, value) for key, value in expected.items()},
        exact={key: blanked(key, value) for key, value in nudged.items()},
        agrees_with=("working",),
    )
    return baseline.all_stats([replace(shard, values=blanked(shard.key, shard.values)) for shard in shards], None)


def farthest(value: Value, others: list[Value]) -> Value:
    """Whichever of the others is farthest from the value."""
    if not isinstance(value, torch.Tensor):
        return value

    def distance(other: torch.Tensor) -> float:
        difference = other.to(torch.complex128) - value.to(torch.complex128)
        return float(difference.abs().nan_to_num(0, 0).sum())

    comparable = (other for other in others if isinstance(other, torch.Tensor) and other.shape == value.shape)
    return max(comparable, key=distance, default=value)


def depends_on_a_tie(value: Value, nudged: Value) -> bool:
    """Whether these are integers, such as indices, that a rounding error moves. For floats, the noise covers that."""
    if not isinstance(value, torch.Tensor) or not isinstance(nudged, torch.Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or torch.equal(value, nudged))
