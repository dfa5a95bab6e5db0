import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    layer = parallelize_module(nn.Linear(4, 7), mesh, ColwiseParallel(output_layouts=Shard(1), use_local_output=False))
    norm = parallelize_module(nn.LayerNorm(7), mesh, SequenceParallel())
    up = parallelize_module(nn.Linear(7, 8), mesh, ColwiseParallel(input_layouts=Shard(1), use_local_output=False))
    down = parallelize_module(nn.Linear(8, 7), mesh, RowwiseParallel(output_layouts=Shard(1), use_local_output=False))
    head = parallelize_module(
        nn.Linear(7, 15), mesh, ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    )
    x = layer(torch.randn(3, 5, 4))
    head(norm(x + down(up(norm(x))))).square().sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
