import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from two_ranks import on_two_ranks


def show(mesh):
    model = nn.Linear(4, 4).requires_grad_(False)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(torch.randn(3, 4, requires_grad=True)).sum().backward()
    model.requires_grad_()
    model(torch.randn(3, 4)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
