import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from two_ranks import on_two_ranks


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return checkpoint(self.layer, self.first(x), use_reentrant=True)


def show(mesh):
    plain = Twice()
    model = copy.deepcopy(plain)
    fully_shard(model.layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    x = torch.randn(3, 4)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        (each(x).sum() + each(x).sum()).backward()
        optimizer.step()
    assert torch.allclose(model(x), plain(x), atol=1e-5), "reentrant-unit-stays-gathered: it uses the old weights"


if __name__ == "__main__":
    on_two_ranks(show)
