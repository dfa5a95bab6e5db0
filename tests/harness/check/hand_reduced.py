"""A case for `rankwise check --data-parallel none`: it reduces gradients by hand. MISTAKE chooses the fault."""

import os

import torch
import torch.distributed as dist
from torch import nn

M = set(os.environ.get("MISTAKE", "none").split(","))


def build():
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    if "zero-init" in M:  # As LoRA's B, DiT's last layer and ControlNet's zero convolutions start.
        nn.init.zeros_(model[2].weight)
    return model


def inputs():
    if "seeded-inputs" in M:
        torch.manual_seed(0)
    return [torch.randn(rows, 8) for rows in (12, 20, 9)]


def loss(output):
    return (output - 1).square().mean()


def parallelize(model, mesh):
    def mean(p):
        dist.all_reduce(p.grad, group=mesh["dp"].get_group())
        p.grad /= mesh["dp"].size()

    for name, p in model.named_parameters():
        if not ("first-not-reduced" in M and name.startswith("0.")):
            p.register_post_accumulate_grad_hook(mean)
    return model
