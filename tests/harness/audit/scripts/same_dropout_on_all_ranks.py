"""One seed for all ranks, so all draw the same dropout masks (transformers 31412)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
features = torch.randn(128, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=True)
loader = DataLoader(data, batch_size=16 // world, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 4))
model = DDP(net) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
if FIXED:
    torch.manual_seed(1 + rank)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT rank {rank}: next mask drops {(net[2](torch.ones(32)) == 0).nonzero().flatten().tolist()}")
if world > 1:
    dist.destroy_process_group()
