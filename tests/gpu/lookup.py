"""A case for `ops`: resizing it puts its indices out of range, and its table is in no state dict."""

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


# torch's own rules for indexing have bugs that differ between its versions.
@torch.library.custom_op("own::lookup", mutates_args=())
def lookup(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, rows)


lookup.register_fake(lambda table, rows: table.new_empty(rows.shape[0], table.shape[1]))


@register_sharding(torch.ops.own.lookup.default)
def rule(table, rows):
    return [([Replicate()], [Replicate(), Replicate()]), ([Shard(0)], [Replicate(), Shard(0)])]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4) + 1)
        self.register_buffer("table", torch.randn(6, 4), persistent=False)

    def forward(self, rows):
        return lookup(self.table, rows) * self.scale


build = Lookup


def inputs():
    return [torch.tensor([5, 0, 3])]
