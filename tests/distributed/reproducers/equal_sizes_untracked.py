import torch
from torch.distributed.tensor import DTensor, Replicate

from two_ranks import on_two_ranks


def show(mesh):
    running_sum = torch.compile(lambda x: x.cumsum(1), backend="aot_eager", dynamic=True)
    running_sum(DTensor.from_local(torch.randn(5, 5, 5), mesh, [Replicate()]).requires_grad_())


if __name__ == "__main__":
    on_two_ranks(show)
