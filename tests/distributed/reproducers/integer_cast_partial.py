import torch
from torch.distributed.tensor import Partial

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("integer-cast-partial", mesh, torch.Tensor.long, (torch.full((2,), 0.75), Partial()))


if __name__ == "__main__":
    on_two_ranks(show)
