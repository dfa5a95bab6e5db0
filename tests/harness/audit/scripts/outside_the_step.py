"""DDP with faults that no gradient of the same script in one process shows. Name any of them:
ema     the averaged copy is updated on rank 0 only
epoch   the sampler is never told the epoch
init    a 'refactoring' that starts from weights 10 times as large
late    from step 10 on, the ranks no longer exchange gradients"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

faults = sys.argv[1:]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
core, rows = torch.nn.Linear(6, 6), torch.randn(16, 6)
if "init" in faults:
    core.weight.data *= 10
opt = torch.optim.AdamW(core.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
net, average = core, copy.deepcopy(core).requires_grad_(False)
if size > 1:
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(core)
sampler, step = DistributedSampler(rows, size, rank), 0
for epoch in range(8):
    if "epoch" not in faults:
        sampler.set_epoch(epoch)
    for x in DataLoader(rows, 8 // size, sampler=sampler):
        step += 1
        net.require_backward_grad_sync = not ("late" in faults and step >= 10)
        (net(x) - x.flip(1)).square().mean().backward()
        opt.step()
        schedule.step()
        opt.zero_grad()
        if rank == 0 or "ema" not in faults:
            for slow, fast in zip(average.parameters(), core.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
