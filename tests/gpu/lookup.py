"""A case for `ops`: resizing it puts its indices out of range, and its buffer is in no state dict."""

import torch
from torch import nn


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(6, 4))
        self.register_buffer("scale", torch.rand(4) + 1, persistent=False)

    def forward(self, rows):
        return self.table.index_select(0, rows) * self.scale


build = Lookup


def inputs():
    return [torch.tensor([5, 0, 3])]
