from dataclasses import replace

import pytest

from rankwise.audit.causes import Cause, Hint
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.trace.events import NUMPY, DataFlow
from rankwise.judge.shard import Key, Shard
from rankwise.judge.sums import error_sums
from rankwise.judge.yardstick import ShardStats
from rankwise.records.findings import TensorKind
from traces import NAMES, STORE, Source, Training, audit, forward, noise, outcome, recorded, with_features


def verdict_of(training, source=None):
    return audit(training, ["reference"], source, against=("alone",))


class Summed(Training):
    def gradient(self, step, rank, name):
        return noise(step, name) * len(self.ranks)


class LossTimesRanks(Summed):
    def activity(self, step, rank):
        return replace(super().activity(step, rank), losses=[float(len(self.ranks))])


class MicrobatchesSummed(Summed):
    def activity(self, step, rank):
        return replace(super().activity(step, rank), losses=[1.0] * len(self.ranks))


class Clipped(Training):
    def gradient(self, step, rank, name):
        return noise(step) / noise(step).norm() * (1.0 if self.spec.as_reference else 2.013)


class RateTimesRanks(Training):
    def rate(self, step, rank):
        return 0.1 * len(self.ranks)


class ScheduleRunsFast(Training):
    def rate(self, step, rank):
        return 0.1 + 0.01 * (step - 1) * len(self.ranks)


class Scrambled(Training):
    def gradient(self, step, rank, name):
        return noise(step, name, bool(self.spec.as_reference))


class Untied(Scrambled):
    def __init__(self, spec):
        super().__init__(spec)
        with_features(self, ties=frozenset({NAMES} if spec.as_reference else ()))


class LeftInEvalMode(Training):
    def began(self, step, rank):
        in_eval_mode = frozenset({"drop"} if step > 5 and not self.spec.as_reference else ())
        return replace(super().began(step, rank), modules=frozenset({"drop"}), in_eval_mode=in_eval_mode)


class StaleAverage(Training):
    def others(self, step, rank):
        is_updated = bool(self.spec.as_reference) or not step
        return [recorded(TensorKind.WEIGHT, "<Average>.up", noise(step))] if is_updated else []


class OtherBuffer(Training):
    def others(self, step, rank):
        return [recorded(TensorKind.BUFFER, "positions", noise(bool(self.spec.as_reference)))] if step == 1 else []


class OtherEvaluation(Training):
    def activity(self, step, rank):
        activity = super().activity(step, rank)
        outputs = STORE.put(noise("outputs") * (1 + 0.01 * bool(self.spec.as_reference)))
        activity.forwards += [forward(noise("held out"), with_gradients=False, outputs=outputs)] * (step == 6)
        return activity


@pytest.mark.parametrize(
    ("training", "cause", "hints"),
    [
        (Summed, Cause.GRADIENTS, [Hint.SUM_OVER_RANKS]),
        (LossTimesRanks, Cause.GRADIENTS, [Hint.LOSS_TIMES_RANKS]),
        (MicrobatchesSummed, Cause.GRADIENTS, [Hint.SUM_OVER_MICROBATCHES]),
        (Clipped, Cause.GRADIENTS, [Hint.CLIPPED_OTHERWISE]),
        (Scrambled, Cause.GRADIENTS, []),
        (Untied, Cause.GRADIENTS, [Hint.TIE]),
        (RateTimesRanks, Cause.RATE, [Hint.RATE_TIMES_RANKS]),
        (ScheduleRunsFast, Cause.RATE, [Hint.SCHEDULE_RUNS_FAST]),
        (LeftInEvalMode, Cause.MODE, []),
        (StaleAverage, Cause.OTHER_MODULE, []),
        (OtherBuffer, Cause.BUFFERS, []),
        (OtherEvaluation, Cause.EVALUATION, []),
    ],
)
def test_a_fault_gets_its_cause_and_only_the_hints_that_fit(training, cause, hints):
    result = verdict_of(training).checks["reference"]
    assert (result.cause, result.hints) == (cause.name.lower(), tuple(hint.name.lower() for hint in hints))


class Wrapped(Training):
    def names(self, rank):
        return NAMES if self.spec.as_reference else tuple(f"inner.{name}" for name in NAMES)

    def gradient(self, step, rank, name):
        return noise(step, name.removeprefix("inner."))


class SplitSequence(Summed):
    def batch(self, step, rank):
        return noise(step).chunk(len(self.ranks), 1)[rank]


class Sliced(Training):
    """Each rank holds half of each of two fused parts."""

    def own(self, whole, rank):
        return whole if self.spec.as_reference else whole.view(2, 2, 2, 6)[:, rank].reshape(4, 6)

    def start(self, rank, name):
        return self.own(noise(name), rank)

    def gradient(self, step, rank, name):
        return self.own(noise(step, name), rank)

    def batch(self, step, rank):
        return noise(step)

    def last_events(self, rank):
        return [DataFlow(frozenset(NAMES), groups=frozenset({(0, 1)})), *super().last_events(rank)]


class SlicedAndSummed(Sliced):
    def gradient(self, step, rank, name):
        return super().gradient(step, rank, name) * len(self.ranks)


class SlicedWithoutProof(Sliced):
    def start(self, rank, name):
        return self.own(noise(name, bool(self.spec.as_reference)), rank)

    def activity(self, step, rank):
        return replace(super().activity(step, rank), losses=[1.0 + bool(self.spec.as_reference)])


class OtherRows(Scrambled):
    def batch(self, step, rank):
        return noise(step, bool(self.spec.as_reference)).chunk(len(self.ranks))[rank]


class OtherBatchSize(Summed):
    def batch(self, step, rank):
        return noise(step, rank)


class NumpyOnEachRank(Scrambled):
    def activity(self, step, rank):
        return replace(super().activity(step, rank), other_draws={NUMPY: rank})


class OtherNames(Training):
    def names(self, rank):
        return ("left", "right") if self.spec.as_reference else NAMES


@pytest.mark.parametrize(
    ("training", "status"),
    [
        (Training, 0),
        (Wrapped, 0),
        (Sliced, 0),
        (SplitSequence, 1),
        (SlicedAndSummed, 1),
        (SlicedWithoutProof, 2),
        (OtherRows, 2),
        (OtherBatchSize, 2),
        (NumpyOnEachRank, 2),
        (OtherNames, 2),
    ],
)
def test_what_cannot_be_compared_is_neither_a_pass_nor_a_mismatch(training, status):
    assert verdict_of(training).status == status


@pytest.mark.parametrize(("had_started", "kind", "stage"), [(True, "error", "reference"), (False, "incomplete", None)])
def test_a_reference_that_fails(had_started, kind, stage):
    class Failing(Training):
        def trace(self, number):
            if self.spec.as_reference:
                raise ScriptFailed("error", "KeyError", (0,), "", had_started, self.spec.name)
            return super().trace(number)

    verdict = verdict_of(Failing)
    assert (verdict.verdict, verdict.stage) == (kind, stage)


@pytest.mark.parametrize(
    ("command", "one_gpu"), [(("python", "train.py"), True), (("torchrun", "--nproc-per-node=8", "train.py"), False)]
)
def test_a_lone_reference_sees_one_gpu(command, one_gpu):
    class OnGpus(Training):
        def __init__(self, spec):
            super().__init__(spec)
            with_features(self, gpus=8)

    source = Source(OnGpus)
    audit(OnGpus, ["reference"], source, against=command)
    assert [spec.as_reference.one_gpu for spec in source.specs[1:]] == [one_gpu]


def test_an_optimizer_that_reduces_is_not_blamed_for_other_data():
    class Reducing(Training):
        def gradient(self, step, rank, name):
            return noise(step, name, rank)

        def weight(self, step, rank, name):
            return super().weight(step, 0, name)

        def stepped(self, step, rank):
            own, other = (Shard.whole(Key(TensorKind.UPDATE, NAMES[0]), noise(seed)) for seed in range(2))
            stats = ShardStats(own.key, own.shape, own.box, error_sums(own, [other], other, other, 0.0))
            return replace(super().stepped(step, rank), updates=[stats])

    class OnOtherRows(Reducing):
        def batch(self, step, rank):
            return noise(step, len(self.ranks)).chunk(len(self.ranks))[rank]

    results = [outcome(each, "reference", against=("alone",)) for each in (Reducing, OnOtherRows)]
    assert results == ["updates_after_reducing", "not checked"]
