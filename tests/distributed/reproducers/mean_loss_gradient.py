import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_gradient
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.arange(4.0), Shard(0)), (torch.zeros(4), Shard(0))
    assert_same_gradient("mean-loss-gradient", mesh, torch.nn.functional.mse_loss, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
