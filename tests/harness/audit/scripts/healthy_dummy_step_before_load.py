"""Healthy: a step on zero gradients makes the optimizer's state, and the load then overwrites all of it (as in
Megatron-LM 6024).
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
STOP = int(sys.argv[sys.argv.index("--stop") + 1]) if "--stop" in sys.argv else 16
features = torch.randn(16, 32, 16)
labels = (features @ torch.randn(16, 4)).argmax(-1)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
if world > 1:
    fully_shard(net, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=5)
start = 0
if os.path.exists("save/.metadata"):
    extra = torch.load("scaler.pt")
    start = extra["step"]
    scaler.load_state_dict(extra["scaler"])
    for p in net.parameters():
        p.grad = torch.zeros_like(p)
    optimizer.step()
    optimizer.zero_grad()
    state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=False))
    dcp.load(state, checkpoint_id="save")
    set_state_dict(net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
for step in range(start, STOP):
    with torch.autocast("cpu", torch.float16, enabled=world == 1):
        logits = net(features[step].chunk(world)[rank])
    scaler.scale(F.cross_entropy(logits.float(), labels[step].chunk(world)[rank])).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 4 == 3:
        if rank == 0:
            torch.save({"step": step + 1, "scaler": scaler.state_dict()}, "scaler.pt")
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=False)), checkpoint_id="save")
print(f"RESULT rank {rank}: last logits {logits.float().square().sum().item():.4f}")
if world > 1:
    dist.destroy_process_group()
