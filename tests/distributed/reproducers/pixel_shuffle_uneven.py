import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("pixel-shuffle-uneven", mesh, torch.nn.PixelShuffle(3), (torch.randn(1, 9, 3, 3), Shard(3)))


if __name__ == "__main__":
    on_two_ranks(show)
