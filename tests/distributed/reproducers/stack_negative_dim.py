import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("stack-negative-dim", mesh, lambda x: torch.stack([x, x], -2), (torch.randn(4, 4), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
