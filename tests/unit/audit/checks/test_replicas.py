from dataclasses import replace

import pytest

from rankwise.audit.causes import Cause
from rankwise.audit.trace.events import DataFlow
from rankwise.records.findings import TensorKind
from traces import NAMES, Training, audit, noise, outcome, recorded


class Unsynchronised(Training):
    first_step = 1

    def gradient(self, step, rank, name):
        return noise(step, name, rank * (step >= self.first_step))


class UnsynchronisedLater(Unsynchronised):
    first_step = 7


class OneBitApart(Training):
    def weight(self, step, rank, name):
        values = super().weight(step, rank, name)
        values[0, 0] = values[0, 0].nextafter(values[0, 0] + rank * (step == 4))
        return values


class SeedPerRank(Unsynchronised):
    flow = DataFlow()

    def start(self, rank, name):
        return noise(name, rank)

    def last_events(self, rank):
        return [self.flow, *super().last_events(rank)]


class GathersFeatures(SeedPerRank):
    """As a contrastive loss does. The ranks have rows of their own, so their weights are replicas."""

    flow = DataFlow(frozenset(NAMES), groups=frozenset({(0, 1)}))


class SlicedByHand(GathersFeatures):
    def batch(self, step, rank):
        return noise(step)


class Experts(SeedPerRank):
    flow = DataFlow(frozenset(NAMES), frozenset(NAMES), frozenset({(0, 1)}))


class RouterNotReduced(SeedPerRank):
    flow = DataFlow(frozenset(NAMES), frozenset(NAMES[:1]), frozenset({(0, 1)}))


class ExpertsNotReducedOverGroups(Experts):
    flow = replace(Experts.flow, groups=frozenset({(0, 1), (2, 3)}))

    def __init__(self, spec):
        super().__init__(spec, world_size=4)


class ExpertsReducedOverGroups(ExpertsNotReducedOverGroups):
    def weight(self, step, rank, name):
        return super().weight(step, rank % 2, name)


class OtherRates(Training):
    def rate(self, step, rank):
        return 0.1 + rank * (step > 4)


class OtherState(OneBitApart):
    def stepped(self, step, rank):
        return replace(super().stepped(step, rank), state={("up.weight", "exp_avg"): str(rank)})


class ReducedInTheStep(Unsynchronised):
    def weight(self, step, rank, name):
        return super().weight(step, 0, name)


class Averaged(Unsynchronised):
    """Before step 5, all ranks get what `joined` makes of their weights."""

    joined = staticmethod(lambda first, second: (first + second) / 2)

    def began(self, step, rank):
        own = {name: [self.weight(step - 1, each, name) for each in self.ranks] for name in NAMES}
        weights = {name: self.joined(*each) if step == 5 else each[rank] for name, each in own.items()}
        heads = {name: tuple(each.flatten()[:8].tolist()) for name, each in weights.items()}
        return replace(super().began(step, rank), heads=heads)


class LoadedFromOneRank(Averaged):
    joined = staticmethod(lambda first, second: first)


class LoadedFromElsewhere(Averaged):
    joined = staticmethod(lambda first, second: noise("file"))


class SummedInAnotherOrder(Training):
    """Both ranks get the same rows. From step 6, `later` is added to the difference."""

    first, later = 1e-7, 0.0

    def batch(self, step, rank):
        return noise("rows", step)

    def gradient(self, step, rank, name):
        return noise(step, name) + rank * (self.first + self.later * (step > 5)) * noise("order")


class SlightlyUnreduced(SummedInAnotherOrder):
    first = 1e-3


class UnreducedAfterRounding(SummedInAnotherOrder):
    later = 1.0


class RoundedOnOtherRows(SummedInAnotherOrder):
    batch = Training.batch


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (Training, "pass"),
        (SlicedByHand, "pass"),
        (Experts, "pass"),
        (ExpertsReducedOverGroups, "pass"),
        (ReducedInTheStep, "pass"),
        (Averaged, "not checked"),
        (LoadedFromOneRank, "never_synchronised"),
        (LoadedFromElsewhere, "not checked"),
        (SummedInAnotherOrder, "pass"),
        (SlightlyUnreduced, "never_synchronised"),
        (UnreducedAfterRounding, "never_synchronised"),
        (RoundedOnOtherRows, "never_synchronised"),
        (Unsynchronised, "never_synchronised"),
        (UnsynchronisedLater, "no_longer_synchronised"),
        (OneBitApart, "other_steps"),
        (SeedPerRank, "other_start"),
        (GathersFeatures, "other_start"),
        (RouterNotReduced, "other_start"),
        (ExpertsNotReducedOverGroups, "other_start"),
        (OtherRates, "other_rates"),
        (OtherState, "other_state"),
    ],
)
def test_outcome(training, expected):
    assert outcome(training, "replicas") == expected


def test_only_the_tensors_without_evidence_are_blamed():
    assert [finding.name for finding in audit(RouterNotReduced, ["replicas"]).findings] == ["down.weight"]


@pytest.mark.parametrize(("updating", "warnings"), [({0, 1}, 0), ({0}, 1)])
def test_an_average_that_one_rank_updates_is_a_warning(updating, warnings):
    class Averaging(Training):
        def others(self, step, rank):
            return [recorded(TensorKind.WEIGHT, "<Average>.up", noise(step))] if not step or rank in updating else []

    verdict = audit(Averaging, ["replicas"])
    assert (verdict.status, len(verdict.warnings)) == (0, warnings)


@pytest.mark.parametrize(("training", "status"), [(Averaged, 0), (LoadedFromElsewhere, 2)])
def test_only_a_mean_is_taken_for_local_sgd(training, status):
    assert audit(training).status == status


def test_an_accepted_start_hides_no_missing_reduction():
    assert outcome(SeedPerRank, "replicas", accept=frozenset({Cause.OTHER_START})) == "never_synchronised"
