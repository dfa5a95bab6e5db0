"""Two gathers are merged into one over the flattened mesh, which takes shards of 2, 1, 1, 1 for 2, 2, 1, 0."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_ranks


def show(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    mesh._flatten()
    whole = torch.arange(1.0, 6.0)
    gathered = distribute_tensor(whole, mesh, [Shard(0), Shard(0)]).full_tensor()
    assert torch.equal(gathered, whole), f"flattened-mesh-uneven-gather: {gathered}"


if __name__ == "__main__":
    on_ranks(4, show)
