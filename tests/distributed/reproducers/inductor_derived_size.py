import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="inductor")
    def reshard(x):
        return x.redistribute(mesh, [Shard(0)]) * 2

    for placement in (Shard(0), Replicate()):
        x = place(torch.randn(8, 12, requires_grad=True), mesh, placement)
        reshard(x).backward(place(torch.randn(8, 12), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
