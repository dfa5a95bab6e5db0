import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.randn(1, 2, 4), Replicate()), (torch.randn(2, 2, 1), Partial()), (torch.zeros(2), Replicate())
    assert_same_output("convolution-placements", mesh, torch.nn.functional.conv1d, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
