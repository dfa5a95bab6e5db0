"""A script for `audit`, alone or under torchrun: train.py DEVICE BACKEND [--never-synchronise]"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

device, backend = sys.argv[1:3]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if size > torch.cuda.device_count() and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
if size > 1:
    dist.init_process_group(backend)
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.randn(48, 8), 8, pin_memory=device == "cuda"):
    with model.no_sync() if "--never-synchronise" in sys.argv else contextlib.nullcontext():
        model(batch[rank::size].to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
