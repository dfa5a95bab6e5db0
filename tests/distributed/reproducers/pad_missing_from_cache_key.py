import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    for width in (1, 2):
        pad = torch.nn.ConstantPad1d(width, 0.0)
        assert_same_output("pad-missing-from-cache-key", mesh, pad, (torch.randn(2, 4), Shard(0)))


if __name__ == "__main__":
    on_two_ranks(show)
