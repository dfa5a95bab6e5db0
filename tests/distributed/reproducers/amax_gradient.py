import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_gradient
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_gradient("amax-gradient", mesh, torch.amax, (torch.arange(4.0), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
