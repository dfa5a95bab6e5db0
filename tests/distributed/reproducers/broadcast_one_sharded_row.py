import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def twice(x):
        return x.expand(2, -1, -1).sum(0) * 2

    for function in (twice, torch.compile(twice, backend="aot_eager")):
        x = place(torch.randn(1, 6, requires_grad=True), mesh, Shard(0))
        function(x).backward(place(torch.ones(1, 6), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
