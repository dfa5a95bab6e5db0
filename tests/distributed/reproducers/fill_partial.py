import torch
from torch.distributed.tensor import Partial

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output("fill-partial", mesh, lambda x: x.fill_(1), (torch.randn(2), Partial()))


if __name__ == "__main__":
    on_two_ranks(show)
