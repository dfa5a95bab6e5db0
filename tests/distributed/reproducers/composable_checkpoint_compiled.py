import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.fsdp import fully_shard

from two_ranks import on_two_ranks


class Block(nn.Sequential):
    def forward(self, x):
        return x + self[2](self[1](self[0](x)).tanh())


class Blocks(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def show(mesh):
    model = Blocks(*(Block(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(2)))
    for block in model:
        fully_shard(composable_checkpoint(block), mesh=mesh)
    compiled = torch.compile(fully_shard(model, mesh=mesh), backend="aot_eager")
    compiled(torch.randn(3, 4, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
