import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from two_ranks import on_two_ranks


def show(mesh):
    embed = parallelize_module(nn.Embedding(16, 8), mesh, RowwiseParallel(input_layouts=Replicate()))
    compiled = torch.compile(lambda tokens: embed(tokens) * 2, backend="eager", dynamic=True)
    compiled(torch.randint(16, (3, 6))).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
