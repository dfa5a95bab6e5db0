import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    def double_through_a_view(x):
        x.t().mul_(2)
        return x

    assert_same_output("transposed-row-is-a-copy", mesh, double_through_a_view, (torch.ones(1, 4), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
