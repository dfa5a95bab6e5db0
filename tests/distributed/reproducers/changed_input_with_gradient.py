import torch
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def double_in_place(x):
        return x.mul_(2) + 1

    x = place(torch.randn(4, 6, requires_grad=True), mesh, Shard(0))
    double_in_place(x.clone())
    torch.compile(double_in_place, backend="aot_eager")(x.clone())


if __name__ == "__main__":
    on_two_ranks(show)
