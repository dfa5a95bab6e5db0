import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from two_ranks import on_ranks


def show(mesh):
    model = fully_shard(nn.Linear(4, 1), mesh=mesh)
    model.set_gradient_divide_factor(2.0)
    model.set_force_sum_reduction_for_comms(True)
    model(torch.ones(1, 4)).sum().backward()
    gradient = model.bias.grad.full_tensor().item()
    assert gradient == 0.5, f"divide-factor-on-one-rank: 1 / 2 is {gradient}"


if __name__ == "__main__":
    on_ranks(1, show)
