import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    assert_same_output(
        "logsumexp-negative-dim", mesh, lambda x: x.logsumexp(-2, keepdim=True), (torch.randn(2, 4), Shard(1))
    )


if __name__ == "__main__":
    on_two_ranks(show)
