"""Small models for `assert_parity`, and compiler backends with a planted fault."""

import pytest
from torch import nn

from rankwise import ParityError, assert_parity
from rankwise.models import mlp

one, two = pytest.mark.ranks(1), pytest.mark.ranks(2)


def verdict_of(build, inputs=mlp.inputs, **options):
    try:
        return assert_parity(build, inputs, **{"backend": "eager", "ac": "none"} | options)
    except ParityError as error:
        return error.verdict


def one_call():
    return mlp.inputs()[:1]


def altering(change):
    """A backend that passes each graph's first output through `change`."""

    def backend(graph, example_inputs):
        def run(*args):
            first, *rest = graph(*args)
            return change(first), *rest

        return run

    return backend


def scale_gradient(factor):
    return altering(lambda output: output.detach() + factor * (output - output.detach()))


class Calls(nn.Module):
    """A Linear whose forward is the given function of the layer and its input."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(mlp.WIDTH, mlp.WIDTH), function

    def forward(self, x):
        return self.function(self.layer, x)


def model(function=lambda layer, x: layer(x).tanh()):
    return lambda: Calls(function)
