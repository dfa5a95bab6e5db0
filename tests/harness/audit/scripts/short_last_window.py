"""The epoch's last accumulation window has two micro-batches, but is divided by four (transformers 39659)."""

import os
import sys
from itertools import islice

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
ACCUMULATE = int(sys.argv[sys.argv.index("--accumulate") + 1]) if "--accumulate" in sys.argv else 4
features = torch.randn(416, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=True)
loader = DataLoader(data, batch_size=64 // ACCUMULATE // world, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
model = DDP(net) if world > 1 else net
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for epoch in range(3):
    sampler.set_epoch(epoch)
    batches = iter(loader)
    while window := list(islice(batches, ACCUMULATE)):
        for x, y in window:
            (F.cross_entropy(model(x), y) / (len(window) if FIXED else ACCUMULATE)).backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT rank {rank}: weight sum {sum(p.sum().item() for p in net.parameters()):.4f}")
if world > 1:
    dist.destroy_process_group()
