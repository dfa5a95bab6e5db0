"""python masked_partial_input.py [BACKEND [dynamic]]"""

import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.layers = nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:  # FSDP breaks the graph inside this loop, so Dynamo gives up on the whole frame.
            x = layer(x)
        return x


def show(mesh):
    mesh = torch.distributed.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(Model(), mesh["tp"], {"embed": RowwiseParallel(input_layouts=Replicate())})
    fully_shard(model.layers[0], mesh=mesh["dp"])
    backend, *dynamic = sys.argv[1:] or ["eager"]
    compiled = torch.compile(fully_shard(model, mesh=mesh["dp"]), backend=backend, dynamic=bool(dynamic))
    try:
        compiled(torch.randint(16, (3, 6)))
    except Exception as error:
        error.__suppress_context__ = False  # Dynamo hides the first error, whose frames name the cause.
        raise


if __name__ == "__main__":
    on_two_ranks(show)
