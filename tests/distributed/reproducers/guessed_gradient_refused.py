import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def add(x, y):
        return x.flatten().view(x.shape) + y

    for function in (add, torch.compile(add, backend="aot_eager")):
        x = place(torch.randn(7, 8, requires_grad=True), mesh, Replicate())
        function(x, place(torch.randn(7, 8), mesh, Shard(0))).backward(place(torch.ones(7, 8), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
