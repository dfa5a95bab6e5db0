import tempfile

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from two_ranks import launch


def show(mesh):
    x, gain = torch.randn(8), torch.randn(8)
    product = torch.compile(lambda x, gain: x * gain)
    result = product(distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(gain, mesh, [Replicate()]))
    assert torch.allclose(result.full_tensor(), x * gain), "rank-missing-from-cache-key"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            launch(2, show, folder)
