import tempfile

import torch
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import launch


def show(mesh):
    torch.compile(lambda x: x * 2)(distribute_tensor(torch.randn(11, 8), mesh, [Shard(0)]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            launch(2, show, folder)
