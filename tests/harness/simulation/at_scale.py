"""A case with one weight of 64 GiB in each block. MISTAKE says what else it does."""

import os

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

MISTAKE = os.environ["MISTAKE"]
WIDTH = 1 << 17 if MISTAKE == "huge" else 512


class Block(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if MISTAKE == "routed":
            y = y * len((y[:, 0] > 0).nonzero())
        if MISTAKE == "dtypes":
            y = y @ torch.ones(WIDTH, WIDTH, dtype=torch.float64)
        if MISTAKE == "last-rank" and dist.get_rank() == dist.get_world_size() - 1 > 0:
            dist.all_reduce(y.detach().sum())
        return y.sin()


class EmptyShard(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(1, 12))

    def forward(self, y):
        if not hasattr(y, "device_mesh"):
            return self.rows + y
        return (self.rows.redistribute(placements=[Shard(0)]) + y).redistribute(placements=[Replicate()]).to_local()


def build():
    if MISTAKE == "numpy":
        arrays = [numpy.ones(1 << 27) for _ in range(400)]
        assert not arrays
    if MISTAKE == "empty-shard":
        return EmptyShard()
    return nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(2)))


def inputs():
    return [torch.randn(1, 12) if MISTAKE == "empty-shard" else torch.randn(300, WIDTH)]


if MISTAKE == "empty-shard":

    def parallelize(model, mesh):
        return distribute_module(model, mesh["tp"])

    def shard_inputs(call, mesh):
        return distribute_tensor(call, mesh["tp"], [Shard(0)])
