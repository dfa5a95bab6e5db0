"""Saves every 4 steps, and resumes from that file if it is there (with --only-if-asked: only with --resume).

Healthy unless one of these is named: optimizer, schedule, average (left out of the load),
position (the epoch starts again).
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

words = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randn(96, 6)
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
parts = {
    "net": net,
    "optimizer": optimizer,
    "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "average": copy.deepcopy(net).requires_grad_(False),
}
step = 0
if os.path.exists("last.pt") and ("--resume" in words or "--only-if-asked" not in words):
    saved = torch.load("last.pt")
    step = saved["step"]
    for name, part in parts.items():
        if name not in words:
            part.load_state_dict(saved[name])
model = nn.parallel.DistributedDataParallel(net)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, 4, sampler=sampler)
first_epoch, skipped = divmod(step, len(loader))
for epoch in range(first_epoch, 2):
    sampler.set_epoch(epoch)
    for index, x in enumerate(loader):
        if epoch == first_epoch and index < skipped and "position" not in words:
            continue
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        parts["schedule"].step()
        with torch.no_grad():
            for slow, fast in zip(parts["average"].parameters(), net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        step += 1
        if step % 4 == 0 and dist.get_rank() == 0:
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, "last.pt")
        if os.environ.get("STOP_AT") == str(step):  # To try the resume by hand.
            sys.exit()
if dist.get_rank() == 0:
    print([round(sum(p.sum().item() for p in parts[name].parameters()), 6) for name in ("net", "average")])
