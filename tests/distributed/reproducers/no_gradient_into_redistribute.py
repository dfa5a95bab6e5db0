import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from two_ranks import on_two_ranks


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return None


def show(mesh):
    x = distribute_tensor(torch.ones(4), mesh, [Shard(0)]).requires_grad_()
    local = x.redistribute(mesh, [Replicate()]).to_local()
    Blocked.apply(DTensor.from_local(local, mesh, [Replicate()])).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
