import torch
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    flatten = torch.compile(lambda x: x.flatten() * 2, backend="aot_eager", dynamic=True)
    flatten(place(torch.randn(4, 9), mesh, Shard(1)))


if __name__ == "__main__":
    on_two_ranks(show)
