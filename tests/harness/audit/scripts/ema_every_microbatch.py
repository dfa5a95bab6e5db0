"""The moving average is updated after every micro-batch, not after every optimizer step (F5-TTS 631)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
ACCUMULATE = int(sys.argv[sys.argv.index("--accumulate") + 1]) if "--accumulate" in sys.argv else 4
features = torch.randn(512, 16)
labels = (features @ torch.randn(16, 4)).argmax(1)
data = TensorDataset(features, labels)
sampler = DistributedSampler(data, num_replicas=world, rank=rank, shuffle=True)
loader = DataLoader(data, batch_size=64 // ACCUMULATE // world, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.95))
model = DDP(net) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        (F.cross_entropy(model(x), y) / ACCUMULATE).backward()
        boundary = (i + 1) % ACCUMULATE == 0
        if boundary:
            optimizer.step()
            optimizer.zero_grad()
        if boundary or not FIXED:
            ema.update_parameters(net)
with torch.no_grad():
    print(f"RESULT rank {rank}: loss of the average {F.cross_entropy(ema(features), labels):.4f}")
if world > 1:
    dist.destroy_process_group()
