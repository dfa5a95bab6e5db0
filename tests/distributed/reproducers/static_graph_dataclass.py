import dataclasses

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from two_ranks import on_two_ranks


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Boxed(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


def show(mesh):
    model = DistributedDataParallel(Boxed(1, 1), static_graph=True)
    model(torch.full((1, 1), float(dist.get_rank()))).logits.sum().backward()
    gradient = model.module.weight.grad.item()
    assert gradient == 0.5, f"static-graph-dataclass: the mean of 0 and 1 is {gradient}"


if __name__ == "__main__":
    on_two_ranks(show)
