"""Look for patterns in a mismatch."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from rankwise.judge.compare import NEGLIGIBLE_FRACTION, Comparison
from rankwise.judge.shard import Key, Shard
from rankwise.records.patterns import CommonFactor, LaterCall, Pattern, WrongRows, WrongShards

# Two factors are the same if they differ by this fraction of their distance from 1.
_SAME_FACTOR = 0.05
# With a larger fraction of its rows wrong, the tensor is wrong as a whole.
_MAX_FRACTION_OF_ROWS = 0.5


def patterns_in(comparison: Comparison, axes: Mapping[str, int], agreed_before: int = 0) -> list[Pattern]:
    """The patterns across tensors. `axes` are the sizes of groups of ranks. `agreed_before` counts earlier calls."""
    later_call = LaterCall(agreed_before) if agreed_before else None
    return [each for each in (_common_factor(comparison, axes), _wrong_shards(comparison), later_call) if each]


def row_errors(shard: Shard, peer: Shard) -> dict[int, float]:
    """The largest error in each of the shard's rows, by the row's number in the whole tensor."""
    actual, expected = shard.values, peer.values
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor) and shard.shape == peer.shape):
        return {}
    if actual.ndim < 2 or not actual.numel() or not actual.is_floating_point():
        return {}
    errors = (actual.detach().cpu() - expected).abs_().nan_to_num_(math.inf)
    return dict(enumerate(errors.flatten(1).amax(1).tolist(), shard.offset[0]))


def wrong_rows(key: Key, errors: Sequence[Mapping[int, float]]) -> WrongRows | None:
    """The pattern within one tensor, from the `row_errors` of all its shards."""
    worst = max((error for rows in errors for error in rows.values()), default=0.0)
    wrong = frozenset(row for rows in errors for row, error in rows.items() if error >= NEGLIGIBLE_FRACTION * worst)
    total = len({row for rows in errors for row in rows})
    if not worst or len(wrong) > _MAX_FRACTION_OF_ROWS * total:
        return None
    return WrongRows(str(key), wrong, total)


def _common_factor(comparison: Comparison, axes: Mapping[str, int]) -> CommonFactor | None:
    scaled = [
        (key.kind, each.measure.factor) for key, each in comparison.items() if each.measure.factor and not each.agrees
    ]
    if not scaled:
        return None
    [(kind, _)] = Counter(kind for kind, _ in scaled).most_common(1)
    factors = [factor for own_kind, factor in scaled if own_kind == kind]
    common = statistics.median_low(factors)
    count = sum(abs(factor - common) <= _SAME_FACTOR * abs(common - 1) for factor in factors)
    if count < 2:
        return None
    total = sum(key.kind == kind and judgement.measure.is_tensor for key, judgement in comparison.items())
    return CommonFactor(kind, common, count, total, tuple(axes.items()))


def _wrong_shards(comparison: Comparison) -> WrongShards | None:
    wrong = {key: judgement for key, judgement in comparison.items() if not judgement.agrees}
    ranks = {judgement.ranks for judgement in wrong.values() if judgement.in_some_shards}
    if len(ranks) == 1 and all(judgement.in_some_shards for key, judgement in wrong.items() if key.kind.is_shared):
        return WrongShards(ranks.pop())
    return None
