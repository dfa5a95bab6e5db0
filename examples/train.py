"""A small DDP training script to try `rankwise audit` on. `python train.py` is the same training in one process.

With --fault, the loop calls the module inside DDP, so the ranks never average their gradients. The loss still falls.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH = 32

parser = argparse.ArgumentParser()
parser.add_argument("--fault", action="store_true")
args = parser.parse_args()

rank = int(os.environ.get("RANK", 0))
world_size = int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(0)
features = torch.randn(256, 8)
dataset = TensorDataset(features, features.sum(1, keepdim=True).sin())
sampler = DistributedSampler(dataset, world_size, rank)
loader = DataLoader(dataset, GLOBAL_BATCH // world_size, sampler=sampler)

module = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
model = module
if world_size > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        outputs = module(inputs) if args.fault else model(inputs)
        loss = nn.functional.mse_loss(outputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(f"epoch {epoch}: loss {loss.item():.4f}")

if world_size > 1:
    dist.destroy_process_group()
