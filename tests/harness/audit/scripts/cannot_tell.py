"""Ways in which a check gives up, or takes one thing for another. The argument names one.

cannot-load        faulty: the script fails on the checkpoint that it wrote itself
reloads-best       faulty: no DDP, so the ranks drift apart; at step 6 they all load rank 0's weights, as a
rollback does
validation-cache   healthy: it saves no model, but caches its validation set on first use
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

way, rank, world = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(128, 8)
data = TensorDataset(x, x.sum(1, keepdim=True))
loader = DataLoader(data, 32 // world, sampler=DistributedSampler(data))
net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
if way == "cannot-load" and os.path.exists("last.pt"):
    net.load_state_dict(torch.load("last.pt"))  # Its names start with "module."
model = net if way == "reloads-best" else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
validation = torch.load("validation.pt") if os.path.exists("validation.pt") else None
step = 0
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for rows, labels in loader:
        torch.nn.functional.mse_loss(model(rows), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step == 6 and way != "validation-cache":
            if rank == 0:
                torch.save(model.state_dict(), "last.pt")
            dist.barrier()
            if way == "reloads-best":
                net.load_state_dict(torch.load("last.pt"))
    if way == "validation-cache":
        if validation is None:
            validation = torch.linspace(-1, 1, 512).view(64, 8)
            if rank == 0:
                torch.save(validation, "validation.pt")
        with torch.no_grad():
            net(validation)
dist.barrier()
dist.destroy_process_group()
