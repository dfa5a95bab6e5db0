import torch
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def scale(x):
        return (x * x.size(1) ** -0.5).to_local().sin()

    for function in (scale, torch.compile(scale, backend="aot_eager", dynamic=True)):
        function(place(torch.randn(12, 6, requires_grad=True), mesh, Shard(1)))


if __name__ == "__main__":
    on_two_ranks(show)
