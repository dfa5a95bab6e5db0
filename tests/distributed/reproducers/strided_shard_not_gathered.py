import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from two_ranks import on_two_ranks


def show(_):
    mesh, whole = init_device_mesh("cpu", (1, 2)), torch.arange(8.0).view(4, 2)
    x = distribute_tensor(whole, mesh, [_StridedShard(0, split_factor=2), Shard(0)])
    torch.testing.assert_close(x.softmax(0).full_tensor(), whole.softmax(0))


if __name__ == "__main__":
    on_two_ranks(show)
