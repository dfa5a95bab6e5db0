import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


@torch.compiler.nested_compile_region
def region(layer, x):
    return layer(x) * 2


def show(mesh):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    first, second = (parallelize_module(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh, plan) for _ in range(2))
    torch.compile(lambda x: region(second, region(first, x)), backend="aot_eager")(
        torch.randn(3, 4, requires_grad=True)
    )


if __name__ == "__main__":
    on_two_ranks(show)
