"""A stream that already gives each rank its own files is sharded again, so half its rows are never seen
(accelerate 4276).
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
features = torch.randn(4, 128, 16)  # four files
labels = (features @ torch.randn(16, 4)).argmax(-1)


class Files(IterableDataset):
    def __iter__(self):
        for file in range(rank, 4, world):
            yield from zip(features[file], labels[file], strict=False)


class EveryNth(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (row for index, row in enumerate(self.source) if index % world == rank)


loader = DataLoader(Files() if FIXED else EveryNth(Files()), batch_size=32 // world)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
model = DDP(net) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
seen = set()
for _epoch in range(2):
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.update(x[:, 0].tolist())
print(f"RESULT rank {rank}: saw {len(seen)} of its {512 // world} rows")
if world > 1:
    dist.destroy_process_group()
