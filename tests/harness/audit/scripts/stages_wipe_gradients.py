"""A new length makes the FSDP stages start again, which drops the gradients accumulated so far (Automodel 3530)."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.ModuleDict({"front": nn.Sequential(nn.Linear(8, 16), nn.GELU()), "back": nn.Linear(16, 8)})
target_map = torch.randn(8, 8)
if world > 1:
    del net["back" if rank == 0 else "front"]
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    (part,) = net.values()
    fully_shard(part, mesh=mesh["dp"])
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)


def half_loss(output, target):
    return F.mse_loss(output, target) / 4  # two windows of two micro-batches


for _step in range(12):
    for length in (5, 7):
        x = torch.randn(8, length, 8)
        y = x @ target_map
        if world == 1:
            (2 * half_loss(net["back"](net["front"](x)), y)).backward()
            continue
        kept = [p.grad for p in net.parameters()]
        if FIXED:
            optimizer.zero_grad()
        stage = PipelineStage(part, rank, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=half_loss, scale_grads=False)
        schedule.step(x) if rank == 0 else schedule.step(target=y)
        for p, earlier in zip(net.parameters(), kept, strict=False):
            if FIXED and earlier is not None:
                p.grad += earlier
    optimizer.step()
    optimizer.zero_grad()
for name, p in net.named_parameters():
    if name.endswith("weight"):
        print(f"RESULT rank {rank}: {name} {(p.to_local() if world > 1 else p).square().sum().item():.5f}")
if world > 1:
    dist.destroy_process_group()
