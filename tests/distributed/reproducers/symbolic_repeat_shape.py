import torch
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    repeat = torch.compile(lambda x, times: x.repeat(times, 1), backend="aot_eager", dynamic=True)
    shape = repeat(distribute_tensor(torch.ones(4, 6), mesh, [Shard(0)]), 2).shape
    assert shape == (8, 6), f"symbolic-repeat-shape: four rows, twice, have the shape {shape}"


if __name__ == "__main__":
    on_two_ranks(show)
