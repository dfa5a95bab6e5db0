import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def scatter_columns(x):
        local = x.full_tensor(grad_placements=[Partial()])
        return DTensor.from_local(funcol.reduce_scatter_tensor(local, "sum", 1, mesh), mesh, [Shard(1)]) * 2

    x = place(torch.randn(8, 4, requires_grad=True), mesh, Replicate())
    result = torch.compile(scatter_columns, backend="inductor", dynamic=True)(x)
    result.backward(place(torch.randn(8, 4), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
