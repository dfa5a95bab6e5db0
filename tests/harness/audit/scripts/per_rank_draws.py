"""Healthy DDP. A proper sampler splits the rows; each rank then draws its own random numbers outside the model.
input   noise is added to the input (diffusion, augmentation, mixup)
second  the draw is the model's second argument, so the first tensor agrees (a timestep, a mask)
shuffle no draws: only the usual pair of shuffle=True in one process and DistributedSampler in several"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

how = sys.argv[1]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Net(torch.nn.Linear):
    def forward(self, x, level):
        return super().forward(x * level)


torch.manual_seed(0)
net, rows = Net(6, 6), torch.randn(64, 6)
if size > 1:
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(net)
torch.manual_seed(1 + rank)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
sampler = None if how == "shuffle" and size == 1 else DistributedSampler(rows, size, rank)
for clean in DataLoader(rows, 8 // size, sampler=sampler, shuffle=sampler is None):
    x = clean + torch.randn_like(clean) if how == "input" else clean
    level = torch.rand(len(x), 1) if how == "second" else 1.0
    (net(x, level) - clean).square().mean().backward()
    opt.step()
    opt.zero_grad()
