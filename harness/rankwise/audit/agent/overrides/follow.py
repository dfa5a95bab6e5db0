"""Keep a rerun on the first run's path: each step starts from that run's weights, and takes its gradients.

So an error shows at its own step, and a wrong update is told from a wrong gradient.
"""

import functools
import operator
from collections.abc import Sequence

import torch

from rankwise.audit.limits import ROUNDING_IN_LAST_PLACE
from rankwise.audit.runs import Confirm, Noise, RunSpec
from rankwise.audit.trace.store import Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.nudge import moved_by_rounding, nudged
from rankwise.judge.shard import Key, Shard, chunks
from rankwise.judge.sums import ErrorSums, error_sums
from rankwise.judge.yardstick import ShardStats
from rankwise.records.findings import TensorKind

_CHUNK = 1 << 20


class Follower:
    def __init__(self, lead: Trace, spec: RunSpec) -> None:
        self.lead = lead
        self.spec = spec
        starts = [rank.started for rank in lead.ranks.values()]
        self._start = Tensors(shard for started in starts for shard in (*started.weights, *started.others))
        self._steps: dict[tuple[int, TensorKind], Tensors] = {}

    def _at(self, step: int, kind: TensorKind) -> Tensors:
        if (step, kind) not in self._steps:
            joined = self.lead.joined(step)
            self._steps[step, kind] = Tensors(joined.gradients if kind.is_gradient else joined.weights)
        return self._steps[step, kind]

    def _weights_after(self, step: int, key: Key) -> Tensors:
        earlier = (self._at(number, TensorKind.WEIGHT) for number in range(step, 0, -1))
        return next((tensors for tensors in earlier if key in tensors), self._start)

    def skips(self, step: int, names: frozenset[str]) -> bool:
        """Whether the first run's scaler skipped this step of these parameters."""
        return any(call.skipped and not names.isdisjoint(call.rates) for call in self.lead.joined(step).calls)

    def take_gradients(self, step: int, shards: Sequence[Shard]) -> None:
        for shard in shards:
            _overwrite(shard, self._at(step, TensorKind.GRAD).counterpart(shard))

    def take_weights(self, step: int, shards: Sequence[Shard]) -> None:
        """Overwrite the shards with the first run's weights after `step` (0 is the start), nudged if the spec asks."""
        for shard in shards:
            source = self._weights_after(step, shard.key).counterpart(shard)
            if isinstance(source.values, torch.Tensor) and shard.key.kind is TensorKind.WEIGHT:
                source = Shard(source.key, self._nudged(source.values), source.shape, source.offset)
            _overwrite(shard, source)

    def _nudged(self, values: torch.Tensor) -> torch.Tensor:
        if isinstance(self.spec, Noise):
            return moved_by_rounding(values, self.spec.low_precision)
        if isinstance(self.spec, Confirm) and self.spec.round:
            return nudged(values, self.spec.round, self.spec.low_precision)
        return values

    def compare_update(self, step: int, shard: Shard, checksum: str) -> ShardStats | None:
        """What the first run's step added to a weight, against this run's. Beside a weight, an error is tiny."""
        after = self._at(step, TensorKind.WEIGHT)
        expected = after.counterpart(shard)
        before = self._weights_after(step - 1, shard.key).counterpart(shard)
        tensors = [each.values for each in (shard, expected, before) if isinstance(each.values, torch.Tensor)]
        if len(tensors) < 3 or not shard.shape == expected.shape == before.shape:
            return None
        key = Key(TensorKind.UPDATE, shard.key.name)
        twin = after.same_place(shard)
        if twin and twin.checksum == checksum:
            return ShardStats(key, shard.shape, shard.box, ErrorSums.of_equal(tensors[0].numel()))
        parts = (_update_sums(key, *(each[index] for each in tensors)) for index in chunks(tensors[0].shape, _CHUNK))
        return ShardStats(key, shard.shape, shard.box, functools.reduce(operator.add, parts))


def _update_sums(key: Key, own: torch.Tensor, leads: torch.Tensor, before: torch.Tensor) -> ErrorSums:
    """The first run is the one that is judged, and this run is its reference."""
    last_place = max(torch.finfo(each.dtype).eps for each in (own, leads))
    wide = torch.promote_types(leads.dtype, torch.float32)
    expected, actual = (each.to("cpu", wide) - before.to(wide) for each in (own, leads))
    blurred = expected + leads.to(wide) * (last_place * ROUNDING_IN_LAST_PLACE)
    shard, peer, noisy = (Shard.whole(key, each) for each in (actual, expected, blurred))
    return error_sums(shard, [peer], peer, noisy, fill_tolerance=0.0)


def _overwrite(shard: Shard, source: Shard) -> None:
    target, values = shard.values, source.values
    if isinstance(target, torch.Tensor) and isinstance(values, torch.Tensor) and shard.shape == source.shape:
        target.data.copy_(values)
