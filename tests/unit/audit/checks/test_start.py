import pytest
import torch

from traces import Training, noise, outcome


def start_outcome(own, theirs):
    class Starting(Training):
        def __init__(self, spec):
            super().__init__(spec, world_size=1, steps=3)

        def start(self, rank, name):
            return theirs if self.spec.as_reference else own

        def gradient(self, step, rank, name):
            return torch.ones_like(own)

    return outcome(Starting, "start", against=("alone",))


@pytest.mark.parametrize("shape", [(1,), (2,), (4,), (16,), (6, 6), (200, 200)])
def test_other_draws_of_one_distribution_pass(shape):
    pairs = [(noise(seed, 0, shape=shape), noise(seed, 1, shape=shape)) for seed in range(12)]
    assert {start_outcome(*pair) for pair in pairs} == {"pass"}


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        (10 * noise(0), noise(0)),
        (torch.zeros(8, 6), noise(0)),
        (torch.ones(4), torch.zeros(4)),
        (torch.ones(8, 6), 1 + 0.01 * noise(0)),
        (noise(0) + 3, noise(1)),
        (1.1 * noise(0, shape=(200, 200)), noise(1, shape=(200, 200))),
    ],
)
def test_another_mean_or_spread_is_a_mismatch(own, theirs):
    assert start_outcome(own, theirs) == "unlike_start"


def test_a_cast_is_no_other_start():
    values = noise(0, shape=(200, 200))
    assert start_outcome(values.bfloat16(), values) == "pass"


def test_it_needs_a_reference():
    assert outcome(Training, "start") == "not checked"
