import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.randn(1, 3), Replicate()), (torch.zeros(1, 2, dtype=torch.int64), Shard(1))
    assert_same_output("gather-sharded-index", mesh, lambda x, index: x.gather(0, index), *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
