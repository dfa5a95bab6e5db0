"""The options of each tensor-parallel style, in eager."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from against_one_process import assert_same_gradients, rows, seeded
from rankwise.models import mlp

pytestmark = pytest.mark.ranks(tp=2)
LAYOUTS = [Replicate(), Shard(0), Shard(1)]


def own_part(whole, mesh, layout):
    return distribute_tensor(whole.detach(), mesh, [layout]).to_local()


@pytest.mark.parametrize(("style", "cut"), [(ColwiseParallel, Shard(0)), (RowwiseParallel, Shard(1))])
def test_a_linear_layer_between_any_layouts(mesh, device, rank, style, cut):
    for given, wanted, is_local in itertools.product(LAYOUTS, LAYOUTS, (True, False)):
        # The first rank's weights are the ones that count.
        layer, plain = (seeded(partial(nn.Linear, mlp.WIDTH, 4, bias=is_local), device, seed) for seed in (rank, 0))
        parallelize_module(layer, mesh, style(input_layouts=given, output_layouts=wanted, use_local_output=is_local))
        x = rows(6, device, 1)
        result, expected = layer(own_part(x, mesh, given)), plain(x)
        assert (layer.weight.placements, isinstance(result, DTensor)) == ((cut,), not is_local)
        local = result if is_local else result.to_local()
        torch.testing.assert_close(local, own_part(expected, mesh, wanted))
        (local.square().sum() + expected.square().sum()).backward()
        assert_same_gradients(layer, plain)


def test_frozen_weights_stay_frozen(mesh, device):
    for style, layer in itertools.product((ColwiseParallel, RowwiseParallel), (nn.Linear, nn.Embedding)):
        frozen = parallelize_module(layer(4, 4, device=device).requires_grad_(False), mesh, style())
        assert not any(parameter.requires_grad for parameter in frozen.parameters()), (style, layer)


@pytest.mark.parametrize("dim", [0, 1])
def test_sequence_parallel_takes_a_local_part_or_any_dtensor(mesh, device, dim):
    x = rows(8, device, 0).view(2, 4, -1)
    for is_local, given in itertools.product(
        (True, False), (own_part(x, mesh, Shard(dim)), distribute_tensor(x, mesh))
    ):
        norm, plain = (nn.LayerNorm(mlp.WIDTH, device=device) for _ in range(2))
        result = parallelize_module(norm, mesh, SequenceParallel(sequence_dim=dim, use_local_output=is_local))(given)
        local = result if is_local else result.to_local()
        torch.testing.assert_close(local, own_part(plain(x), mesh, Shard(dim)))
        (local.exp().sum() + plain(x).exp().sum()).backward()
        assert_same_gradients(norm, plain)


def test_inputs_and_outputs_are_prepared_alone(mesh, device):
    x = rows(6, device, 0)
    for given, wanted, is_local in itertools.product(LAYOUTS, LAYOUTS, (True, False)):
        styles = (
            PrepareModuleInput(input_layouts=given, desired_input_layouts=wanted, use_local_output=is_local),
            PrepareModuleOutput(output_layouts=given, desired_output_layouts=wanted, use_local_output=is_local),
        )
        for style, value in itertools.product(styles, (own_part(x, mesh, given), distribute_tensor(x, mesh, [given]))):
            result = parallelize_module(nn.Identity(), mesh, style)(value)
            assert isinstance(result, DTensor) != is_local
            assert torch.equal(result if is_local else result.to_local(), own_part(x, mesh, wanted))


def test_what_a_style_cannot_do_is_refused(mesh, device):
    def call(style, value):
        return parallelize_module(nn.Identity(), mesh, style)(value)

    x, one, two = rows(6, device, 0), (Shard(0),), (Shard(0), Shard(0))
    refusals = [
        ("ColwiseParallel currently only", lambda: call(ColwiseParallel(), x)),
        ("RowwiseParallel currently only", lambda: call(RowwiseParallel(), x)),
        ("to be a torch.Tensor or DTensor", lambda: call(SequenceParallel(), 1)),
        ("should not be None", lambda: PrepareModuleInput(input_layouts=one)),
        ("same length", lambda: PrepareModuleInput(input_layouts=one, desired_input_layouts=two)),
        ("same length", lambda: PrepareModuleInput(input_kwarg_layouts={"x": Shard(0)})),
        ("same length", lambda: PrepareModuleOutput(output_layouts=one, desired_output_layouts=two)),
        ("module inputs and", lambda: call(PrepareModuleInput(input_layouts=two, desired_input_layouts=two), x)),
        ("module outputs and", lambda: call(PrepareModuleOutput(output_layouts=two, desired_output_layouts=two), x)),
        ("to be a torch.Tensor!", lambda: call(PrepareModuleInput(input_layouts=one, desired_input_layouts=one), 1)),
    ]
    for words, refused in refusals:
        with pytest.raises((AssertionError, NotImplementedError, ValueError), match=words):
            refused()


def test_a_style_shows_its_options(mesh):
    inputs = "input_layouts=None, desired_input_layouts=None, input_kwarg_layouts={}, desired_input_kwarg_layouts={}"
    outputs = "output_layouts=(Replicate(),), desired_output_layouts=(Shard(dim=0),), use_local_output=True"
    layouts = {"output_layouts": Replicate(), "desired_output_layouts": Shard(0)}
    shown = {
        ColwiseParallel(): "input_layouts=(Replicate(),), output_layouts=(Shard(dim=-1),), use_local_output=True",
        RowwiseParallel(): "input_layouts=(Shard(dim=-1),), output_layouts=(Replicate(),), use_local_output=True",
        SequenceParallel(): "sequence_dim=1, use_local_output=False",
        PrepareModuleInput(): f"{inputs}, use_local_output=False",
        PrepareModuleOutput(**layouts): outputs,
        PrepareModuleInputOutput(**layouts): f"{inputs}, use_local_input=False, {outputs}",
    }
    for style, options in shown.items():
        assert repr(style) == f"{type(style).__name__}({options})"
