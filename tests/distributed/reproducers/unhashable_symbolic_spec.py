import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def exchange(x, y):
        joined = torch.cat([x[1:], y[:1]]).full_tensor()
        there = funcol.all_to_all_single(joined.t().contiguous(), None, None, mesh)
        back = funcol.all_to_all_single(there.sin(), None, None, mesh)
        return DTensor.from_local(back.t(), mesh, [Replicate()]) * 2

    for placement in (Shard(0), Shard(1)):
        x = place(torch.randn(8, 8, requires_grad=True), mesh, placement)
        exchange(x, place(torch.randn(8, 8, requires_grad=True), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
