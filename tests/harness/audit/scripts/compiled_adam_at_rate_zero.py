"""A compiled Adam step on DTensors gives NaN where the warm-up's first rate is 0 and a gradient is too (pytorch
126514).
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 64))
if world > 1:
    mesh = dist.init_device_mesh("cpu", (world,))
    parallelize_module(
        net, mesh, {"0": ColwiseParallel(use_local_output=False), "1": ColwiseParallel(), "3": RowwiseParallel()}
    )
optimizer = torch.optim.AdamW(net.parameters(), lr=torch.tensor(0.01))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + FIXED) / 4))


@torch.compile(backend="aot_eager")
def update():
    optimizer.step()


for _step in range(12):
    tokens = torch.randint(64, (32,))
    loss = F.cross_entropy(net(tokens), (tokens + 1) % 64)
    loss.backward()
    optimizer.step() if "--eager" in sys.argv else update()
    schedule.step()
    optimizer.zero_grad()
print(f"RESULT rank {rank}: last loss {loss.item():.4f}")
if world > 1:
    dist.destroy_process_group()
