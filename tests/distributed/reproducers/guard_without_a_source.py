import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from two_ranks import on_two_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def show(_):
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    up = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    down = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    model = nn.Sequential(Block(), Block())
    for index, block in enumerate(model):
        parallelize_module(block, mesh["tp"], {"norm": SequenceParallel(), "up": up, "down": down})
        model[index] = torch.compile(block, backend="aot_eager", dynamic=None)
        for module in (block.up, block.down, model[index]):
            fully_shard(module, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    for size in ((3, 4), (2, 8)):
        model(distribute_tensor(torch.randn(*size, 8), mesh["tp"], [Shard(1)]).requires_grad_()).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
