"""The distributed path forgets to divide by its 2 micro-batches. DDP's mean over the ranks is right."""

import os

import torch
import torch.distributed as dist

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
net = torch.nn.Linear(6, 6)
if size > 1:
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for batch in torch.randn(5, 8, 6):
    parts = batch.chunk(size)[rank].chunk(2) if size > 1 else [batch]
    for x in parts:
        (net(x) - x.flip(1)).square().mean().backward()  # the mistake: no "/ len(parts)"
    opt.step()
    opt.zero_grad()
