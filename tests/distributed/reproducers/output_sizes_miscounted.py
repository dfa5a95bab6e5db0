import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def sine(x):
        local = x.redistribute(mesh, [Shard(1)]).to_local()
        return DTensor.from_local(local.sin(), mesh, [Shard(1)]) * 2

    for placement in (Shard(0), Replicate()):
        sine(place(torch.randn(12, 12, requires_grad=True), mesh, placement))


if __name__ == "__main__":
    on_two_ranks(show)
