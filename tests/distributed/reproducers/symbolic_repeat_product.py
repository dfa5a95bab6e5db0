import torch
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    repeat = torch.compile(lambda x, times: x.repeat(1, times), backend="aot_eager", dynamic=True)
    repeat(distribute_tensor(torch.ones(4, 6), mesh, [Shard(1)]), 2)


if __name__ == "__main__":
    on_two_ranks(show)
