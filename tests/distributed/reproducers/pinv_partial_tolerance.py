import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.tensor([1.0, 0.3]).diag(), Replicate()), (torch.tensor(0.2), Partial())
    assert_same_output("pinv-partial-tolerance", mesh, lambda x, rtol: torch.linalg.pinv(x, rtol=rtol), *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
