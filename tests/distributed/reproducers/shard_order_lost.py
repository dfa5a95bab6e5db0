import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

from two_ranks import on_ranks


def show(_):
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(4.0)
    usual = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
    second_axis_first = (ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0)),)
    spec = DTensorSpec(mesh, usual.placements, usual._spec.tensor_meta, shard_order=second_axis_first)
    first, second = mesh.get_coordinate()
    x = DTensor(whole[2 * second + first].reshape(1), spec, requires_grad=False)
    for function in (DTensor.full_tensor, torch.compile(lambda x: x.full_tensor(), backend="aot_eager")):
        gathered = function(x)
        assert torch.equal(gathered, whole), f"shard-order-lost: {gathered}"


if __name__ == "__main__":
    on_ranks(4, show)
