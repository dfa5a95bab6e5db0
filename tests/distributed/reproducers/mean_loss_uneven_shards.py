import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.arange(3.0), Shard(0)), (torch.zeros(3), Shard(0))
    assert_same_output("mean-loss-uneven-shards", mesh, torch.nn.functional.mse_loss, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
