import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def double(x):
        local = x.redistribute(mesh, [Shard(0)]).to_local()
        doubled = DTensor.from_local(local * 2, mesh, [Shard(0)])
        return doubled, doubled.to_local()

    double(place(torch.randn(4, 6, requires_grad=True), mesh, Partial()))


if __name__ == "__main__":
    on_two_ranks(show)
