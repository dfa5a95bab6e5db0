import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    whole = torch.arange(4.0)
    x = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    (slope,) = torch.autograd.grad(x.redistribute(mesh, [Replicate()]).pow(3).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad((slope + x).sum(), x)
    assert torch.equal(curve.full_tensor(), 6 * whole + 1), f"second-derivative-cut: {curve}"


if __name__ == "__main__":
    on_two_ranks(show)
