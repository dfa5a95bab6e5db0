import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from two_ranks import on_two_ranks


def tp_block(mesh):
    """In eager, its recomputation stops at the last tensor that backward needs, which comes before the all-reduce."""
    block = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    return parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def recomputed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


def all_reduces_in_backward(function):
    loss = function(torch.randn(6, 4, requires_grad=True)).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    return sum(event.name == "c10d::allreduce_" for event in profile.events())


def show(mesh):
    block = tp_block(mesh)
    in_eager = all_reduces_in_backward(recomputed(block))
    compiled = all_reduces_in_backward(recomputed(torch.compile(block, backend="aot_eager")))
    assert compiled == in_eager, "compiled-block-recomputed-whole"


if __name__ == "__main__":
    on_two_ranks(show)
