import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_gradient
from two_ranks import on_two_ranks


def show(mesh):
    pool = torch.nn.AdaptiveAvgPool2d((5, None))
    assert_same_gradient("adaptive-pool-gradient", mesh, pool, (torch.randn(2, 2, 2), Shard(1)))


if __name__ == "__main__":
    on_two_ranks(show)
