import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    for k in (1, 2):
        assert_same_output(
            "size-missing-from-cache-key", mesh, lambda x, k=k: x.topk(k).values, (torch.randn(2, 4), Shard(0))
        )


if __name__ == "__main__":
    on_two_ranks(show)
