"""A case for `ops` whose operator runs on a GPU alone. Its rule is wrong unless the variable RULE is `right`."""

import os

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


@torch.library.custom_op("own::rows", mutates_args=(), device_types="cuda")
def rows(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, index)


rows.register_fake(lambda table, index: table.new_empty(len(index), table.shape[1]))


@register_sharding(torch.ops.own.rows.default)
def rule(table, index):
    right = [([Replicate()], [Replicate(), Replicate()]), ([Shard(1)], [Shard(1), Replicate()])]
    # A rank's shard of the table is too short for the indices.
    wrong = [([Replicate()], [Shard(0), Replicate()])]
    return right if os.environ.get("RULE") == "right" else right + wrong


class Model(torch.nn.Module):
    def forward(self, table, index):
        return rows(table, index)


build = Model


def inputs():
    return [(torch.randn(6, 4), torch.tensor([5, 0]))]
