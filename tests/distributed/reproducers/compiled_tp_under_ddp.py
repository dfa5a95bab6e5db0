import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

from two_ranks import on_two_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def show(mesh):
    block = parallelize_module(Block(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    block.compile(backend="aot_eager", dynamic=False)
    model = nn.Sequential(block)
    _pre_dp_module_transform(model)  # What DDP needs to take a TP model. DDP itself plays no part.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(6, 4, requires_grad=True)).square().sum().backward()
        optimizer.step()


if __name__ == "__main__":
    on_two_ranks(show)
