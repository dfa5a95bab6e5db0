import torch
from torch.distributed.tensor import Replicate

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output(
        "squeeze-in-place-shape", mesh, torch.matmul, (torch.randn(2), Replicate()), (torch.randn(2, 2), Replicate())
    )


if __name__ == "__main__":
    on_two_ranks(show)
