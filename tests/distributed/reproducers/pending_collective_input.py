import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    embed = parallelize_module(nn.Embedding(16, 8), mesh, RowwiseParallel(input_layouts=Replicate()))
    block = torch.compile(lambda x: x.tanh(), backend="aot_eager")
    output = block(embed(torch.arange(6)))
    assert output.requires_grad, "pending-collective-input"


if __name__ == "__main__":
    on_two_ranks(show)
