from dataclasses import replace

import pytest
import torch

from rankwise.audit.trace.events import DataFlow, DeclaredInput, Fetch, LoaderPass, Shuffle
from traces import Training, audit, forward, noise, outcome, with_features

TABLE = noise("table", shape=(96, 6))


def generator(*seed):
    return torch.Generator().manual_seed(hash(seed) % 2**31)


class Epochs(Training):
    """Three epochs of 12 steps, from a DistributedSampler."""

    table = TABLE
    shuffle = Shuffle.SEEDED
    seed = 0

    def __init__(self, spec):
        super().__init__(spec, steps=36)

    def order(self, epoch, rank):
        return torch.randperm(96, generator=generator(self.seed, epoch))[rank::2]

    def activity(self, step, rank):
        epoch, number = divmod(step - 1, 12)
        indices = self.order(epoch, rank).split(4)[number]
        info = LoaderPass(epoch + 1, epoch * 12, 96, self.shuffle, 12)
        forwards = [forward(self.table[indices], passes=(info.number,))]
        return replace(
            super().activity(step, rank), forwards=forwards, fetches=[Fetch(info, 4, tuple(indices.tolist()))]
        )


class WithReplacement(Epochs):
    def order(self, epoch, rank):
        return torch.randint(96, (48,), generator=generator(self.seed, epoch, rank))


class Duplicates(Epochs):
    table = TABLE[:6].repeat(16, 1)


class Pairs(Epochs):
    table = TABLE[:48].repeat(2, 1)


class NoSampler(Epochs):
    def order(self, epoch, rank):
        return torch.randperm(96, generator=generator(self.seed, epoch, rank))[:48]


class OneSeed(WithReplacement):
    def order(self, epoch, rank):
        return super().order(epoch, 0)


class OneSeedWithOwnLabels(OneSeed):
    def activity(self, step, rank):
        return replace(super().activity(step, rank), losses=[float(rank)])


class NoSamplerAndALossModule(NoSampler):
    def activity(self, step, rank):
        activity = super().activity(step, rank)
        activity.forwards.append(replace(forward(torch.ones(4, 1)), module="criterion"))
        return activity


class Exchanging(OneSeed):
    def last_events(self, rank):
        return [DataFlow(groups=frozenset({(0, 1)})), *super().last_events(rank)]


class OrderRepeats(Epochs):
    def order(self, epoch, rank):
        return super().order(0, rank)


class Unshuffled(OrderRepeats):
    shuffle = Shuffle.NONE


def tensor_parallel(base, **layout):
    class TensorParallel(base):
        def __init__(self, spec):
            super().__init__(spec)
            with_features(self, tensor_groups=frozenset({(0, 1)}), layouts=(DeclaredInput((0, 1), **layout),))

    return TensorParallel


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (Training, "pass"),
        (Epochs, "pass"),
        (Unshuffled, "pass"),
        (OneSeedWithOwnLabels, "not checked"),
        (Exchanging, "pass"),
        (OneSeed, "same_rows"),
        (NoSampler, "overlapping_rows"),
        (NoSamplerAndALossModule, "overlapping_rows"),
        (OrderRepeats, "order_repeats"),
        (tensor_parallel(OneSeed, is_replicated=True), "pass"),
        (tensor_parallel(Epochs, is_replicated=True), "group_gets_other_rows"),
        (tensor_parallel(Epochs, is_replicated=False, is_split_batch=True), "pass"),
        (tensor_parallel(OneSeed, is_replicated=False, is_split_batch=True), "same_rows"),
    ],
)
def test_outcome(training, expected):
    assert outcome(training, "data") == expected


@pytest.mark.parametrize("training", [WithReplacement, Duplicates, Pairs])
def test_rows_that_repeat_by_chance_raise_no_alarm(training):
    assert {outcome(type("Seeded", (training,), {"seed": seed}), "data") for seed in range(4)} == {"pass"}


@pytest.mark.parametrize(("states", "warnings"), [((b"a", b"b"), 0), ((b"a", b"a"), 1)])
def test_equal_dropout_masks_are_a_warning(states, warnings):
    class Dropping(Training):
        def activity(self, step, rank):
            return replace(
                super().activity(step, rank), forwards=[forward(noise(step, rank), random_state=(states[rank],))]
            )

    verdict = audit(Dropping, ["data"])
    assert (verdict.status, len(verdict.warnings)) == (0, warnings)


@pytest.mark.parametrize(("indices", "warnings"), [([(0, 2), (1, 3)], 0), ([(0, 1), (0, 1)], 0), ([(0, 2), (1, 0)], 1)])
def test_validation_rows_that_count_twice_are_a_warning(indices, warnings):
    class Evaluating(Epochs):
        def activity(self, step, rank):
            activity = super().activity(step, rank)
            activity.fetches += [Fetch(LoaderPass(9, 12, 3), 2, indices[rank])] * (step == 13)
            return activity

    assert len(audit(Evaluating, ["data"]).warnings) == warnings
