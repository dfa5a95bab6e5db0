import math
from dataclasses import replace

import pytest

from rankwise.audit.trace.events import Port, Tap, TappedModules
from traces import STORE, Training, audit, noise, outcome


class BadStart(Training):
    def start(self, rank, name):
        return noise(name) * (math.nan if name == "down.weight" else 1)


class BadGradient(Training):
    def gradient(self, step, rank, name):
        return noise(step, name) * (math.inf if step == 7 else 1)

    def last_events(self, rank):
        finite = {("up", Port.OUTPUT): True, ("act", Port.OUTPUT): False, ("down", Port.INPUT): False}
        finite["down", Port.OUTPUT] = False
        return [TappedModules([Tap(*key, "", 6, STORE.put(noise()), value) for key, value in finite.items()])]


class BadInput(BadGradient):
    def batch(self, step, rank):
        return noise(step, rank) * (math.nan if (step, rank) == (7, 1) else 1)


class BadUpdate(Training):
    def weight(self, step, rank, name):
        return noise(name) * (math.inf if step == 2 else step)


class Skipping(Training):
    skipped = 3

    def stepped(self, step, rank):
        stepped = super().stepped(step, rank)
        return replace(stepped, gradients=[], weights=[], skipped=True) if step <= self.skipped else stepped


class AlwaysSkipping(Skipping):
    skipped = 10


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (Training, "pass"),
        (Skipping, "pass"),
        (BadStart, "nonfinite_start"),
        (BadGradient, "nonfinite_gradients"),
        (BadInput, "nonfinite_input"),
        (BadUpdate, "nonfinite_update"),
        (AlwaysSkipping, "always_skipped"),
    ],
)
def test_outcome(training, expected):
    assert outcome(training, "finite") == expected


@pytest.mark.parametrize(("training", "step", "place"), [(BadStart, 1, "down"), (BadGradient, 7, "act")])
def test_it_names_where_the_value_first_appears(training, step, place):
    verdict = audit(training, ["finite"])
    assert (verdict.step, verdict.place) == (step, place)
