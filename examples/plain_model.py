"""A case for a plain model: rankwise check examples/plain_model.py"""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

TP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def build():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))


def inputs():
    return [torch.randn(rows, 8, requires_grad=True) for rows in (12, 20, 9)]
