"""An epoch takes 20,000 steps, as real ones do. Healthy unless one of these is named:

order  the sampler is never told the epoch
eval   the distributed path leaves the model in eval mode after the first validation
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
rows, held_out = torch.randn(160_000, 6), torch.randn(40_000, 6)
model = net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.2), nn.Linear(12, 6))
if size > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows, size, rank)
loader = DataLoader(rows, 8 // size, sampler=sampler, num_workers=1)
for epoch in range(3):
    if "order" not in sys.argv:
        sampler.set_epoch(epoch)
    for x in loader:
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    net.eval()
    with torch.no_grad():
        print(epoch, sum((net(x) - x.flip(1)).square().sum().item() for x in DataLoader(held_out, 8)))
    if not (size > 1 and "eval" in sys.argv):
        net.train()
