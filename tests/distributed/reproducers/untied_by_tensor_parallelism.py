from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
    model[1].weight = model[0].weight
    parallelize_module(model, mesh, {"0": RowwiseParallel(), "1": ColwiseParallel()})
    assert model[1].weight is model[0].weight, "untied-by-tensor-parallelism"


if __name__ == "__main__":
    on_two_ranks(show)
