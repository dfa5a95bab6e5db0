"""For tests that drive a parallel model themselves: the same model in one process, and the comparison with it."""

import torch
from torch.distributed.tensor import DTensor

from rankwise.internals.distributed import plain_name
from rankwise.models import mlp


def seeded(build, device, seed=0):
    torch.manual_seed(seed)
    return build().to(device)


def rows(count, device, seed, width=mlp.WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed)).to(device)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(parallel, plain, factor=1, **tolerances):
    """`parallel` may hold only some of the parameters, as a pipeline's stage does."""
    seen = {plain_name(name): whole(parameter.grad) for name, parameter in parallel.named_parameters()}
    expected = {name: plain.get_parameter(name).grad for name in seen}
    lost = [name for name in seen if seen[name] is None and expected[name] is not None]
    assert not lost, f"no gradient for {lost}"
    assert any(gradient is not None for gradient in expected.values())
    torch.testing.assert_close(seen, {n: g if g is None else g * factor for n, g in expected.items()}, **tolerances)


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
