import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.rand(2, 1, 1), Replicate()), (torch.randn(2, 1, 1), Shard(0))
    assert_same_output(
        "solve-triangular-batch",
        mesh,
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, left=False),
        *inputs,
    )


if __name__ == "__main__":
    on_two_ranks(show)
