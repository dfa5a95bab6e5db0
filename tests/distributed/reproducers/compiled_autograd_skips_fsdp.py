import copy

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from two_ranks import on_two_ranks


def train(mesh, shard):
    plain = nn.Linear(4, 2)
    sharded = shard(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (plain, sharded)]
    for _ in range(2):
        batches = torch.randn(2, 8, 4, requires_grad=True)
        plain(batches).square().mean().backward()
        loss = sharded(batches[mesh.get_rank()]).square().mean()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    seen, expected = sharded(batches), plain(batches)
    assert torch.allclose(seen, expected, atol=1e-5), f"compiled-autograd-skips-fsdp: {seen}, not {expected}"


def show(mesh):
    train(mesh, lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True))
    train(mesh, lambda model: fully_shard(model, mesh=mesh))


if __name__ == "__main__":
    on_two_ranks(show)
