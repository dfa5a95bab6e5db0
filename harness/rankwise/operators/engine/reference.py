"""What a trial must give, and how its DTensors are handed to the judge.

`check` takes its noise from a float64 run, and confirms a suspect on nudged numbers. Trials are mostly in float64
already, so each brings its own measure of the noise, and a suspect counts at once. Fresh ranks must then repeat it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rankwise.capture.live import shards_of
from rankwise.internals import distributed
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import ABSENT, Key, Shard, Value
from rankwise.judge.yardstick import ShardStats, Yardstick
from rankwise.records.findings import Finding

Values = dict[Key, Value]
# A tensor that is zero in exact arithmetic is measured against this size. Inputs are of order 1.
LEAST_SIZE = 1e-4


@dataclass(frozen=True)
class PlainResults:
    """The results on plain tensors."""

    values: Values
    # Gives the values with other rounding errors. It is called only if the floor alone is exceeded.
    noisy: Callable[[], Values]
    # Of these, only the shapes and dtypes count.
    shape_only: frozenset[Key] = frozenset()
    # Whether a tensor may be slightly scaled. The rule suspects that even if it allows the error.
    allows_scaled_noise: bool = False

    @classmethod
    def within(cls, values: Mapping[Key, torch.Tensor], noise: float) -> "PlainResults":
        """A reference for a smooth computation, whose rounding errors have a known bound."""
        return cls(dict(values), lambda: {key: each + noise for key, each in values.items()}, allows_scaled_noise=True)

    def shards(self, results: Mapping[Key, Any]) -> list[Shard]:
        """This rank's shards of a trial's results. A collective, if one is a partial sum."""
        absent = [Shard(key, ABSENT) for key in self.values if key not in results]
        return [shard for key, each in results.items() for shard in _shards(key, each, self.values.get(key))] + absent

    def stats(self, shards: Sequence[Shard], with_noise: bool) -> list[ShardStats]:
        noisy = self.noisy() if with_noise else self.values
        tied = {key for key, value in self.values.items() if _depends_on_a_tie(value, noisy[key])}

        def blanked(key: Key, value: Value) -> Value:
            is_blank = (key in self.shape_only or key in tied) and isinstance(value, torch.Tensor)
            return torch.zeros_like(value) if is_blank else value  # type: ignore[arg-type]

        working = {key: blanked(key, value) for key, value in self.values.items()}
        exact = {key: blanked(key, value) for key, value in noisy.items()} if with_noise else working
        yardstick = Yardstick(working, exact, agrees_with=("working",))
        return [yardstick.stats(replace(shard, values=blanked(shard.key, shard.values)), None) for shard in shards]

    def findings(self, stats_by_rank: Sequence[Sequence[ShardStats]]) -> list[Finding]:
        return [each for each in findings_of(stats_by_rank) if not (self.allows_scaled_noise and _is_allowed(each))]


def findings_of(stats_by_rank: Sequence[Sequence[ShardStats]]) -> list[Finding]:
    """The wrong tensors of a trial. Equal keys on several ranks are one tensor, and its dtype gives its limits."""
    return findings_in(compare(stats_by_rank, None, least_size=LEAST_SIZE, all_shared=True))


def as_value(value: Any) -> Value:
    """Any result of an operator, in a form that the judge takes."""
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense()
    if isinstance(value, float | complex):
        return torch.tensor(value)
    return None if value is None else repr(value)


def _shards(key: Key, actual: Any, expected: Value) -> list[Shard]:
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


def _depends_on_a_tie(value: Value, noisy: Value) -> bool:
    """Whether these are integers, such as indices, that a rounding error moves. For floats, the noise covers that."""
    if not isinstance(value, torch.Tensor) or not isinstance(noisy, torch.Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or torch.equal(value, noisy))


def _is_allowed(finding: Finding) -> bool:
    return finding.error is not None and finding.allowed is not None and finding.error <= finding.allowed
