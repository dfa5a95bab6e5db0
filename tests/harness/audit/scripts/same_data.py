"""DDP, but the seed that picks the batch ignores the rank: two ranks do the work of one."""

import os

import torch
import torch.distributed as dist

many = "RANK" in os.environ
torch.manual_seed(0)  # the mistake: no "+ rank", and no sampler
net = torch.nn.Linear(6, 3)
if many:
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.AdamW(net.parameters(), lr=0.01)
table, answers = torch.randn(500, 6), torch.randn(500, 3)
for _ in range(5):
    pick = torch.randint(500, (4,))
    (net(table[pick]) - answers[pick]).square().mean().backward()
    opt.step()
    opt.zero_grad()
