import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.randn(10, 3), Partial()), (torch.randint(10, (10, 2)), Replicate())
    assert_same_output("gather-partial", mesh, lambda x, index: x.gather(0, index), *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
