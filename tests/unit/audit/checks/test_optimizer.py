from dataclasses import replace

import pytest
import torch

from rankwise.audit.trace.events import TrainingEnded
from rankwise.records.findings import TensorKind
from traces import Training, audit, noise, outcome, recorded


class IdleRank(Training):
    trace_options = {"idle_ranks": (2,)}  # noqa: RUF012


class Unheld(Training):
    def began(self, step, rank):
        return replace(super().began(step, rank), unheld=frozenset({"head.weight"}))


class ShardedByHand(Training):
    def began(self, step, rank):
        return replace(super().began(step, rank), **{"unheld" if rank else "held": frozenset({"head.weight"})})

    def names(self, rank):
        return ("up.weight",) if rank else ("head.weight",)


class OwnOptimizer(Unheld):
    def others(self, step, rank):
        return [recorded(TensorKind.WEIGHT, "head.weight", noise(step))]


class SecondNeverSteps(Training):
    def began(self, step, rank):
        return replace(super().began(step, rank), held=frozenset({"up.weight", "head.weight"}))


class SecondNeverStepsInALongRun(SecondNeverSteps):
    def __init__(self, spec):
        super().__init__(spec, steps=20)


class SecondNeverStepsToTheEnd(SecondNeverSteps):
    def last_events(self, rank):
        return [TrainingEnded(self.features, by_itself=True)]


class Zeroed(Training):
    def gradient(self, step, rank, name):
        return torch.zeros(8, 6)


class OneTensorUnused(Training):
    def gradient(self, step, rank, name):
        return noise(step) * (name == "up.weight")


class Unmoved(Training):
    def weight(self, step, rank, name):
        return self.start(rank, name)


class RateBelowRounding(Unmoved):
    def rate(self, step, rank):
        return 1e-9


class ZeroRate(Training):
    def rate(self, step, rank):
        return 0.0


class Strays(Training):
    def stepped(self, step, rank):
        return replace(super().stepped(step, rank), strays=1)


class TooEarly(Strays, Unheld):
    pass


class StaleMasters(Training):
    def began(self, step, rank):
        return replace(super().began(step, rank), stale=frozenset({"up.weight"}))


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (Training, "pass"),
        (ShardedByHand, "pass"),
        (OneTensorUnused, "pass"),
        (RateBelowRounding, "pass"),
        (IdleRank, "rank_never_steps"),
        (Unheld, "no_optimizer"),
        (TooEarly, "optimizer_too_early"),
        (SecondNeverSteps, "not checked"),
        (SecondNeverStepsInALongRun, "optimizer_never_steps"),
        (SecondNeverStepsToTheEnd, "optimizer_never_steps"),
        (Zeroed, "zeroed"),
        (Unmoved, "not_moved"),
        (StaleMasters, "stale_masters"),
    ],
)
def test_outcome(training, expected):
    assert outcome(training, "optimizer") == expected


@pytest.mark.parametrize("training", [OwnOptimizer, Strays, ZeroRate])
def test_training_that_cannot_be_followed_is_no_pass(training):
    verdict = audit(training)
    assert (verdict.status, verdict.checks["optimizer"].result) == (2, "not checked")


def test_an_ignored_parameter_needs_no_optimizer():
    assert outcome(Unheld, "optimizer", ignore=("head",)) == "pass"
