import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("scan-negative-dim", mesh, lambda x: x.cumsum(-1), (torch.ones(4), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
