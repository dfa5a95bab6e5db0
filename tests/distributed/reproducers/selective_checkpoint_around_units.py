import functools

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from two_ranks import on_two_ranks


class Selective(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(self.block, x, use_reentrant=False, context_fn=policy)


def show(mesh):
    model = Selective()
    for module in (model.block[0], model.block[2], model.block, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    for loss in [model(torch.randn(3, 4, requires_grad=True)).sum() for _ in range(2)]:
        loss.backward()


if __name__ == "__main__":
    on_two_ranks(show)
