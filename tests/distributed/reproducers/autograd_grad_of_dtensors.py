import torch
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    torch._dynamo.config.trace_autograd_ops = True
    weight = distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)]).requires_grad_()
    step = torch.compile(lambda: torch.autograd.grad(weight.to_local().sin().sum(), [weight]), backend="aot_eager")
    step()


if __name__ == "__main__":
    on_two_ranks(show)
