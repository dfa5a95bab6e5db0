import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_ranks


def show(_):
    # Each axis divides the six rows, but the two together do not.
    x = distribute_tensor(torch.ones(6, 4), init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(0)])
    x.flatten()


if __name__ == "__main__":
    on_ranks(4, show)
