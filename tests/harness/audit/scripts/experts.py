"""Two experts, one on each rank, that get their tokens through an uneven all-to-all. One process holds both."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

mistake = " ".join(sys.argv[1:])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.router = nn.Linear(6, 6), nn.Linear(6, 2)
        # With `one-name`, each rank's expert is experts.0.
        names = ["0"] if "one-name" in mistake else [str(number) for number in range(rank, 2, size)]
        torch.manual_seed(1 + rank)
        self.experts = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})

    def forward(self, x):
        x = self.embed(x)
        weight, choice = self.router(x).softmax(-1).max(-1)
        order, counts = choice.argsort(stable=True), choice.bincount(minlength=2)
        if size == 1:
            parts = zip(self.experts.values(), x[order].split(counts.tolist()), strict=True)
            y = torch.cat([expert(part) for expert, part in parts])
        else:
            dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
            here, there = arriving.tolist(), counts.tolist()
            (expert,) = self.experts.values()
            y = expert(all_to_all_single(x.new_empty(sum(here), 6), x[order], here, there))
            y = all_to_all_single(x.new_empty(len(x), 6), y, there, here)
        return weight[:, None] * y[order.argsort()]


if size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = Mixture()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    x = torch.randn(32, 6, generator=torch.Generator().manual_seed(step))[rank::size]
    model(x).square().mean().backward()
    for name, parameter in model.named_parameters() if size > 1 else ():
        if "experts" not in name and not ("router" in name and "router-not-reduced" in mistake):
            dist.all_reduce(parameter.grad)
        if not ("experts" in name and "experts-not-divided" in mistake):
            parameter.grad /= size
    optimizer.step()
    optimizer.zero_grad()
