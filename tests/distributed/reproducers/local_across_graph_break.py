import torch
from torch.distributed.tensor import DTensor, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def double(x):
        x = x.sin()
        local = x.to_local()
        torch._dynamo.graph_break()
        return DTensor.from_local(local * 2, mesh, x.placements)

    double(place(torch.randn(4, 6, requires_grad=True), mesh, Shard(0))).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
