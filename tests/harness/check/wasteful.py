"""Two TP blocks with right numbers. MISTAKE names what the compiled ones waste."""

import os

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.checkpoint import checkpoint

MISTAKE = os.environ.get("MISTAKE")
TP_PLAN = {"blocks.*.up": ColwiseParallel(use_local_output=False), "blocks.*.down": RowwiseParallel()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 256), nn.Linear(256, 32)

    def body(self, x):
        hidden = self.up(x).tanh()
        if MISTAKE == "traffic" and torch.compiler.is_compiling() and isinstance(hidden, DTensor):
            hidden = hidden.redistribute(placements=[Replicate()])
        return x + self.down(hidden)

    def forward(self, x):
        if MISTAKE == "memory" and torch.compiler.is_compiling():
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


build = Model


def inputs():
    return [torch.randn(256, 32)]
