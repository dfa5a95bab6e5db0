import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from two_ranks import on_ranks


def show(mesh):
    model = nn.Sequential(nn.Linear(8, 8, bias=False))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, reshard_after_forward=2, shard_placement_fn=lambda _: Shard(1))
    model(torch.randn(3, 8, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_ranks(4, show)
