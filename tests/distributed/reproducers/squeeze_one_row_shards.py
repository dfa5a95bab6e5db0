import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("squeeze-one-row-shards", mesh, torch.squeeze, (torch.randn(2, 3), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
