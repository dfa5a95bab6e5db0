"""A weight that both ranks hold whole meets a sharded input. MISTAKE names a way round the bug that this shows."""

import os

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

WAY_ROUND = os.environ.get("MISTAKE")
if WAY_ROUND == "no-cache":
    torch._functorch.config.enable_autograd_cache = False


class Product(nn.Linear):
    def forward(self, x):
        return x @ self.weight


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Product(4, 512, bias=False)])

    def forward(self, x):
        y = self.blocks[0](x)
        return y.full_tensor() if isinstance(y, DTensor) else y


def build():
    return Model()


def inputs():
    return [torch.randn(6, 512)]


def shard_inputs(x, mesh):
    return distribute_tensor(x, mesh["tp"], [Shard(1)])


def parallelize(model, mesh):
    if WAY_ROUND == "own-caches":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{os.environ['CACHES']}/{mesh.get_rank()}"
    block, placement = model.blocks[0], Shard(0) if WAY_ROUND == "sharded" else Replicate()
    block.weight = nn.Parameter(distribute_tensor(block.weight.detach(), mesh["tp"], [placement]))
    return model


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model, (x,) = build(), inputs()
    parallelize(model, mesh).blocks[0].compile()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        model(shard_inputs(x, mesh)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
