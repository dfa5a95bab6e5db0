import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    mesh = torch.distributed.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), mesh["tp"], {"*": ColwiseParallel()})
    model[1].weight = model[0].weight
    FullyShardedDataParallel(model, device_mesh=mesh["dp"], device_id=torch.device("cpu"), use_orig_params=True)
    assert model[1].weight is model[0].weight, "untied-by-fsdp1"


if __name__ == "__main__":
    on_two_ranks(show)
