import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from two_ranks import on_two_ranks


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


def show(_):
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    plain = Pair()
    model = copy.deepcopy(plain)
    fully_shard(list(model.layers), mesh=mesh)
    fully_shard(model, mesh=mesh)
    parameters = list(model.parameters())
    for is_last in (False, True):
        model.set_requires_all_reduce(is_last)
        x = torch.randn(3, 4)
        model(x).sum().backward()
        plain(x).sum().backward()
    for own, expected in zip(parameters, plain.parameters(), strict=True):
        assert torch.allclose(own.grad.full_tensor(), expected.grad, atol=1e-5), "hsdp-reentrant-group: wrong gradient"


if __name__ == "__main__":
    on_two_ranks(show)
