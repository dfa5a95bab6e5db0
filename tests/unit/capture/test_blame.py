"""Taps, the judge and `blame` together name the module at fault."""

import pytest
import torch
from torch import nn

from rankwise.capture.blame import blame, sequential_names
from rankwise.capture.source import SourceLines
from rankwise.capture.taps import Taps, plain_modules
from rankwise.judge.compare import compare
from rankwise.judge.rule import FULL
from rankwise.judge.shard import Key, Shard
from rankwise.judge.yardstick import Yardstick
from rankwise.records.findings import TensorKind
from rankwise.records.verdict import Location


class Scale(nn.Module):
    def __init__(self, forward_factor=1, backward_factor=1):
        super().__init__()
        self.factors = forward_factor, backward_factor

    def forward(self, x):
        return x.detach() * self.factors[0] + (x - x.detach()) * self.factors[1]


class Model(nn.Module):
    def __init__(self, *factors):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), Scale(*factors), nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(("factors", "what"), [((2, 1), "output"), ((1, 2), "backward")])
def test_the_first_wrong_module_is_named(factors, what):
    taps = Taps()
    models = [taps.attach(model) for model in (Model(), Model(*factors))]
    good, bad = (taps.record(lambda model=model: model(torch.ones(2, 4)).sum().backward()) for model in models)
    stats = Yardstick(good, good).all_stats([Shard.whole(key, value) for key, value in bad.items()], FULL)
    first = next(key for key, judgement in compare([stats], FULL).items() if not judgement.agrees)
    assert blame(first, list(good), sequential_names(plain_modules(models[0]))) == Location("layers.1", what)

    taps.remove()
    assert taps.record(lambda: models[0](torch.ones(2, 4))) == {}


def test_a_wrong_gradient_is_its_owners():
    assert blame(Key(TensorKind.GRAD, "layers.0.bias"), [], ()) == Location("layers.0", "grad bias")


def test_a_module_is_placed_at_its_own_forward_or_else_at_its_caller():
    model = Model()
    source = SourceLines(plain_modules(model))
    model(torch.ones(2, 4))
    assert source.lines["layers.1"] == f"{__file__}:{Scale.forward.__code__.co_firstlineno}"
    assert source.lines["layers.0"] == f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}"
