import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    multiply = torch.compile(lambda x, y: x * y, backend="aot_eager", dynamic=True)
    x = place(torch.randn(2, 12, requires_grad=True), mesh, Shard(0))
    multiply(x, place(torch.randn(2, 12), mesh, Replicate())).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
