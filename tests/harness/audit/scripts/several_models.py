"""A generator and a critic with an optimizer each, and a frozen teacher that is called first. It sets no seed."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

mistake = " ".join(sys.argv[1:])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
teacher = nn.Hardtanh()
generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
critic = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
if size > 1:
    dist.init_process_group("gloo")
    generator = DistributedDataParallel(generator)
    if mistake != "critic-not-wrapped":
        critic[0] = DistributedDataParallel(critic[0])
optimizers = [torch.optim.Adam(model.parameters(), 1e-2) for model in (critic, generator)]

for step in range(100):
    noise = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))[rank::size]
    real, fake = teacher(noise), generator(noise)
    optimizers[0].zero_grad()
    scores = critic(torch.cat([real, fake.detach()])).chunk(2)
    ((scores[0] - 1).square().mean() + scores[1].square().mean()).backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    (critic(fake) - 1).square().mean().backward()
    optimizers[1].step()
