import sys

import torch
from torch.distributed.tensor import Shard

from against_plain import assert_same, place
from two_ranks import on_two_ranks

# The second call makes the shard's sizes dynamic, and leaves the global ones static.
CALLS = [(8, Shard(0)), (8, Shard(1)), (12, Shard(1))]
if "uneven" in sys.argv:
    CALLS = [(4, Shard(0)), (5, Shard(0))]  # The second rank has two rows both times.


def show(mesh):
    divide = torch.compile(lambda x: x / x.shape[0], backend="aot_eager")
    for rows, placement in CALLS:
        whole = torch.randn(rows, 6)
        assert_same("stale-global-size", divide(place(whole, mesh, placement)), whole / rows)


if __name__ == "__main__":
    on_two_ranks(show)
