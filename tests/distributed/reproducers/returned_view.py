import torch
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager")
    def with_first_column(x):
        doubled = x * 2
        return doubled, doubled[:, :1]

    with_first_column(place(torch.randn(4, 6, requires_grad=True), mesh, Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
