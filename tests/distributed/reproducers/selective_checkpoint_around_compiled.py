import functools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from two_ranks import on_two_ranks


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Selective(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(4, 4)
        self.block.compile(backend="aot_eager")

    def forward(self, x):
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(self.block, x, use_reentrant=False, context_fn=policy)


def show(mesh):
    DistributedDataParallel(Selective())(torch.randn(3, 4, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
