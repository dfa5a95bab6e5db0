import torch
from torch.distributed.tensor import Partial, Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.randn(4), Partial()), (torch.tensor([3, 0, 2, 1]), Shard(0))
    assert_same_output("index-partial", mesh, lambda x, index: x[index], *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
