import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    compiled(torch.randn(3, 6, 8, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
