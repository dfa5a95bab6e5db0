import torch
from torch.distributed.tensor import DTensor, Shard

from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager", dynamic=True)
    def product_of_halves(x):
        return torch.mul(*x.split(x.shape[1] // 2, dim=1))

    product_of_halves(DTensor.from_local(torch.randn(4, 12, requires_grad=True), mesh, [Shard(0)]))


if __name__ == "__main__":
    on_two_ranks(show)
