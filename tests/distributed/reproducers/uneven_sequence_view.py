import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    model = nn.Sequential(nn.Linear(10, 16), nn.Linear(16, 10))
    down = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    parallelize_module(model, mesh, {"0": ColwiseParallel(input_layouts=Shard(1)), "1": down})
    x = distribute_tensor(torch.randn(3, 7, 10, requires_grad=True), mesh, [Shard(1)])
    model(x).full_tensor().backward(torch.randn(3, 7, 10))


if __name__ == "__main__":
    on_two_ranks(show)
