import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from two_ranks import on_two_ranks


class Ignoring(nn.Linear):
    def forward(self, x, unused):
        return super().forward(x)


def show(mesh):
    side, unit = nn.Linear(4, 4), fully_shard(Ignoring(4, 4), mesh=mesh)
    x = torch.randn(3, 4, requires_grad=True)
    unit(x, side(x)).sum().backward()
    assert side.weight.grad is None, "unit-input-gets-zeros: weight decay would now move an unused layer"


if __name__ == "__main__":
    on_two_ranks(show)
