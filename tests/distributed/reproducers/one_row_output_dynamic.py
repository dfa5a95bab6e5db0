import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    to_rows = torch.compile(lambda x: x.redistribute(mesh, [Shard(0)]) * 2, backend="aot_eager", dynamic=True)
    to_rows(place(torch.randn(2, 8), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
