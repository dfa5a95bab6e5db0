"""A pair of runs, and what the judge says of their tensors in one step."""

import functools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.audit import limits
from rankwise.audit.trace.store import RecordedShard, Tensors
from rankwise.audit.trace.trace import Trace
from rankwise.judge.compare import Comparison, compare, without_scaling
from rankwise.judge.rule import FULL, HALF, Precision
from rankwise.judge.shard import Key, Shard
from rankwise.judge.sums import ErrorSums, error_sums
from rankwise.judge.yardstick import ShardStats
from rankwise.records.findings import TensorKind


def _within(tolerance: float, precision: Precision = FULL) -> Precision:
    """The rule for tensors whose noise is not measured."""
    return replace(precision, floor=tolerance, suspect_scaling=tolerance, caught_scaling=2 * tolerance)


IN_EVALUATION = "in evaluation"
# The same tensors from two runs that differ only by rounding.
Noise = tuple[Tensors, Tensors]


def shard_stats(
    shard: RecordedShard, expected: Tensors, noise: Noise | None = None, fill_tolerance: float = 0.0
) -> ShardStats:
    own, twin = shard.tensor, expected.same_place(shard)
    if own and twin and own.checksum == twin.checksum and own.is_finite and own.dtype.is_floating_point:
        sums = ErrorSums.of_equal(math.prod(shard.box.extent), own.squares)
    else:
        peer = expected.counterpart(shard)
        plain, nudged = (tensors.counterpart(shard) for tensors in noise) if noise else (peer, peer)
        sums = error_sums(shard.load(), [peer], plain, nudged, fill_tolerance)
    return ShardStats(shard.key, shard.shape, shard.box, sums)


def by_rank(stats: Mapping[int, Sequence[ShardStats]]) -> list[Sequence[ShardStats]]:
    return [stats.get(rank, ()) for rank in range(max(stats, default=0) + 1)]


@dataclass(frozen=True)
class Pair:
    """Both runs started each step from the first run's weights."""

    first: Trace
    subject: Trace
    reference: Trace
    # What the reference is called in a sentence, such as "with compile off".
    called: str
    ignores: Callable[[Key], bool]
    # Two runs that differ only by rounding. Without them, only the floor is allowed.
    noise: tuple[Trace, Trace] | None = None

    @property
    def is_same_command(self) -> bool:
        """Whether both runs are of one command, so that each rank is held against itself."""
        return not self.reference.spec.as_reference

    @property
    def precision(self) -> Precision:
        own, theirs = self.subject.features, self.reference.features
        if own.low_precision_reduction or theirs.low_precision_reduction:
            return HALF
        if own.low_precision or theirs.low_precision:
            return replace(HALF, mixed=own.low_precision or self.is_same_command)
        return FULL

    def gradients_and_buffers(self, step: int, only: Collection[Key] | None = None) -> Comparison:
        """Weights that are frozen count as buffers."""

        def is_judged(key: Key) -> bool:
            is_unreduced = key.kind.is_gradient and key.name in self.reference.spec.alignment.unreduced
            return not (self.ignores(key) or is_unreduced) and (only is None or key in only)

        precision = self.precision
        stats, expected = self._stats(lambda trace, rank: trace.ranks[rank].at(step).gradients, is_judged)
        if abs(scaling := self._common_scaling(step)) <= precision.suspect_scaling:
            stats = without_scaling(stats, scaling)
        # The gradients that backward computes first come first.
        comparison = compare(stats, precision, reversed(expected))
        changed = {key for key in self._changed(step) if not self._is_of_other_module(key)}
        stats, expected = self._stats(functools.partial(self._others, step, changed), is_judged, precision.floor)
        return comparison | compare(stats, precision, [key for key in expected if key.kind is TensorKind.BUFFER])

    def other_modules(self, step: int) -> Comparison:
        """Moving averages follow from weights that are the same in both runs, so they need no measure of the noise."""
        changed = set(filter(self._is_of_other_module, self._changed(step)))

        def first_replicas(trace: Trace) -> Tensors:
            return Tensors(shard for rank in trace.ranks for shard in self._others(step, changed, trace, rank))

        own, expected = first_replicas(self.subject), first_replicas(self.reference)
        keys = [key for key in own.shards if key in expected and not self.ignores(key)]
        stats = [shard_stats(shard, expected) for key in keys for shard in own.shards[key].values()]
        weights = [each for each in stats if each.key.kind is TensorKind.WEIGHT]
        # Buffers may hold statistics of activations, which are as precise as the model is.
        buffers = [each for each in stats if each.key.kind is TensorKind.BUFFER]
        return compare([weights], None) | compare([buffers], _evaluation_precision(self.precision), all_shared=True)

    def updates(self, step: int) -> Comparison:
        """The first run's, which the reference has held against its own."""
        ranks = self.reference.at(step)
        stats = {
            rank: [each for each in own.updates if not self._ignores_update(each.key)] for rank, own in ranks.items()
        }
        comparison = compare(by_rank(stats), _within(limits.UPDATE_TOLERANCE))
        if unreduced := self.reference.spec.alignment.unreduced:
            # The reference has stepped on its own gradients. Adam makes a full step of one that is all rounding.
            loose = compare(by_rank(stats), _within(limits.step_tolerance(self.precision.suspect_scaling)))
            dust = {key.name for key in self.dust(step)}
            comparison = {key: loose[key] if key.name in unreduced else each for key, each in comparison.items()}
            comparison = {key: each for key, each in comparison.items() if key.name not in unreduced & dust}
        if self.is_same_command:
            return comparison
        # The reference's ranks say nothing of the command's.
        all_ranks = tuple(self.subject.ranks)
        return {key: replace(each, ranks=all_ranks, in_some_shards=False) for key, each in comparison.items()}

    def evaluation(self, step: int) -> Comparison:
        """Each module's outputs that train nothing, before this step, for the rows that it got in both runs."""
        own, theirs = (_evaluated(trace, step) for trace in (self.subject, self.reference))
        stats = []
        for key, outputs in own.items():
            if (rows := [row for row in outputs if row in theirs.get(key, ())]) and not self.ignores(key):
                actual = Shard.whole(key, torch.tensor([outputs[row] for row in rows]))
                peer = Shard.whole(key, torch.tensor([theirs[key][row] for row in rows]))
                stats.append(ShardStats(key, actual.shape, actual.box, error_sums(actual, [peer], peer, peer, 0.0)))
        return compare([stats], _evaluation_precision(self.precision))

    def dust(self, step: int) -> set[Key]:
        """The reference's gradients that lie below the rule's floor of its largest, as one does that should be zero."""
        shards = Tensors(self.reference.joined(step).gradients)
        largest = {
            key: max((each.tensor.largest for each in own.values() if each.tensor), default=0)
            for key, own in shards.shards.items()
        }
        return {key for key, size in largest.items() if size < self.precision.floor * max(largest.values())}

    def _common_scaling(self, step: int) -> float:
        """How much longer the usual gradient is than the reference's. The summaries give it for all, kept or not."""
        own, theirs = (_gradient_squares(trace, step) for trace in (self.subject, self.reference))
        ratios = [own[key] / theirs[key] for key in own.keys() & theirs.keys() if 0 < theirs[key] < math.inf]
        return math.sqrt(statistics.median(ratios)) - 1 if ratios else 0.0

    def _ignores_update(self, key: Key) -> bool:
        return any(self.ignores(Key(kind, key.name)) for kind in (TensorKind.UPDATE, TensorKind.GRAD))

    def _is_of_other_module(self, key: Key) -> bool:
        return self.subject.is_of_other_module(key.name) or self.reference.is_of_other_module(key.name)

    def _changed(self, step: int) -> set[Key]:
        """The buffers and unstepped weights that either run recorded at this step."""
        steps = [own for trace in (self.subject, self.reference) for own in trace.at(step).values()]
        stepped = {name for own in steps for name in own.rates}
        return {shard.key for own in steps for shard in own.began.others if shard.key.name not in stepped}

    def _others(self, step: int, keys: set[Key], trace: Trace, rank: int) -> list[RecordedShard]:
        """A rank's shards of `keys`. What a rerun has not changed is the first run's start, and is stored once."""
        shards = [shard for shard in trace.ranks[rank].others_before(step) if shard.key in keys] if keys else []
        unchanged = {shard.key for shard in shards if not shard.is_kept}
        sources = self.first.ranks.values() if trace.spec.as_reference else [self.first.ranks[rank]]
        starts = [shard for source in sources for shard in source.started.others if shard.key in unchanged]
        return [shard for shard in shards if shard.is_kept] + starts

    def _stats(
        self,
        select: Callable[[Trace, int], list[RecordedShard]],
        is_judged: Callable[[Key], bool],
        fill_tolerance: float = 0.0,
    ) -> tuple[Sequence[Sequence[ShardStats]], list[Key]]:
        """Each rank's statistics of the shards that `select` gives, and the keys that the reference has."""

        @functools.cache
        def tensors(trace: Trace, only_rank: int | None) -> Tensors:
            shards = (shard for rank in trace.ranks if only_rank in (None, rank) for shard in select(trace, rank))
            return Tensors(shard for shard in shards if is_judged(shard.key) and shard.is_kept)

        # Replicas that are equal are read once.
        known: dict[tuple[object, ...], ShardStats] = {}
        stats: dict[int, list[ShardStats]] = {}
        for rank in self.subject.ranks:
            peer = rank if self.is_same_command else None
            expected = tensors(self.reference, peer)
            noise = (tensors(self.noise[0], peer), tensors(self.noise[1], peer)) if self.noise else None
            for shard in tensors(self.subject, rank):
                # A frozen weight that only the command has is its own affair.
                if shard.key in expected or shard.key.kind is not TensorKind.WEIGHT:
                    checksums = (each and each.checksum for each in (shard.tensor, expected.same_place(shard)))
                    identity = (shard.key, shard.box, *checksums)
                    if identity not in known:
                        known[identity] = shard_stats(shard, expected, noise, fill_tolerance)
                    stats.setdefault(rank, []).append(known[identity])
        return by_rank(stats), list(tensors(self.reference, None).shards)


def _gradient_squares(trace: Trace, step: int) -> dict[Key, float]:
    squares: dict[Key, float] = {}
    for shard in Tensors(trace.joined(step).gradients):
        squares[shard.key] = squares.get(shard.key, 0.0) + (shard.tensor.squares if shard.tensor else 0.0)
    return squares


def _evaluation_precision(precision: Precision) -> Precision:
    if precision is FULL:
        return _within(limits.UPDATE_TOLERANCE)
    return _within(limits.EVALUATION_TOLERANCE_IN_LOW_PRECISION, HALF)


def _evaluated(trace: Trace, step: int) -> dict[Key, dict[tuple[int, int], list[float]]]:
    """Each row's output. A row that one rank evaluates twice may meet another state each time, and is left out."""
    outputs: dict[Key, dict[tuple[int, int], list[float]]] = {}
    repeated = set()
    for own in trace.at(step).values():
        seen = set()
        for forward in own.activity.forwards:
            if not (forward.rows and forward.outputs):
                continue
            key = Key(TensorKind.OUTPUT, forward.module if trace.is_of_other_module(forward.module) else IN_EVALUATION)
            for fingerprint, output in zip(forward.rows.load().tolist(), forward.outputs.load().tolist(), strict=True):
                # An output's width may depend on the batch, as that of similarities does.
                row = fingerprint, forward.width
                if (key, row) in seen:
                    repeated.add((key, row))
                seen.add((key, row))
                outputs.setdefault(key, {}).setdefault(row, output)
    return {key: {row: own[row] for row in own if (key, row) not in repeated} for key, own in outputs.items()}
