import copy

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def penalty_gradient(model, x):
    (slope,) = torch.autograd.grad((x + model(x)).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def show(mesh):
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    model = parallelize_module(copy.deepcopy(plain), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    seen, expected = penalty_gradient(model, x), penalty_gradient(plain, x)
    assert torch.allclose(seen, expected), f"tp-second-derivative: {seen}, and in one process {expected}"


if __name__ == "__main__":
    on_two_ranks(show)
