"""Hold a function on DTensors against the same function on plain tensors, with torch alone."""

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


def place(whole, mesh, placement):
    if not placement.is_partial():
        return distribute_tensor(whole.detach().clone(), mesh, [placement]).requires_grad_(whole.requires_grad)
    term = whole.detach() * (2, -1)[mesh.get_rank()]
    return DTensor.from_local(term, mesh, [placement]).requires_grad_(whole.requires_grad)


def assert_same(name, seen, expected):
    """The global shape, this rank's shape, and the values."""
    cuts = [Replicate() if placement.is_partial() else placement for placement in seen.placements]
    own = distribute_tensor(expected.detach(), seen.device_mesh, cuts, src_data_rank=None).to_local()
    assert seen.shape == expected.shape, f"{name}: shape {seen.shape}, not {expected.shape}"
    assert seen.to_local().shape == own.shape, f"{name}: a shard of shape {seen.to_local().shape}, not {own.shape}"
    whole = seen.full_tensor()
    assert torch.allclose(whole, expected, atol=1e-5), f"{name}: {whole}, not {expected}"


def assert_same_output(name, mesh, function, *inputs):
    """Each input is a tensor and its placement."""
    seen = function(*(place(whole, mesh, placement) for whole, placement in inputs))
    assert_same(name, seen, function(*(whole for whole, _ in inputs)))


def assert_same_gradient(name, mesh, function, *inputs):
    """Of the first input."""
    plain = [whole for whole, _ in inputs]
    plain[0].requires_grad_()
    placed = [place(whole, mesh, placement) for whole, placement in inputs]
    function(*placed).full_tensor().square().sum().backward()
    function(*plain).square().sum().backward()
    assert_same(name, placed[0].grad, plain[0].grad)
