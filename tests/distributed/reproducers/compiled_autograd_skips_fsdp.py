import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from two_ranks import on_two_ranks


def show(mesh):
    plain = nn.Linear(4, 2)
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh)
    batches = torch.randn(2, 8, 4)
    plain(batches).square().mean().backward()
    loss = sharded(batches[mesh.get_rank()]).square().mean()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    gradient = sharded.bias.grad
    gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
    assert torch.allclose(gradient, plain.bias.grad), f"compiled-autograd-skips-fsdp: {gradient}, not {plain.bias.grad}"


if __name__ == "__main__":
    on_two_ranks(show)
