import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    whole = torch.arange(10.0).view(2, 5)
    gathered = distribute_tensor(whole, mesh, [Shard(1)]).redistribute(mesh, [Replicate()])
    assert gathered.to_local().is_contiguous(), "uneven-gather-leaves-gaps"


if __name__ == "__main__":
    on_two_ranks(show)
