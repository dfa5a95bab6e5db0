"""A small DDP script, which the words on its command line vary: variations.py [WORD...]

Healthy: teacher, pinned, numpy, stream, saves, scaler, reducing (Adam that averages the gradients itself), half.
Faults: stale-teacher, halved, twice (with stream), no-scaler, next-epoch (both with saves), not-divided (with
reducing),
one-block-in-eager, hangs-in-compile.
"""

import copy
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

words = set(sys.argv[1:])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group()
torch.manual_seed(0)
rows = torch.randn(48, 8)
calls = []


class Block(nn.Linear):
    logs = False

    def inner(self, x):
        if self.logs:
            calls.append(1)
        return super().forward(x).tanh()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if "one-block-in-eager" in words else self.inner(x)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[rank :: size * size if "twice" in words else size])


class Reducing(torch.optim.Adam):
    def step(self):
        for parameter in net.parameters() if size > 1 else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= size
        self.param_groups[0]["lr"] = 0.01 * (size if "not-divided" in words else 1)
        super().step()
        self.param_groups[0]["lr"] = 0.01


def wait_for_the_other(graph, inputs):
    dist.barrier(groups[rank])
    return graph.forward


model = net = nn.Sequential(Block(8, 8), Block(8, 8))
teacher = copy.deepcopy(net).requires_grad_(False) if "teacher" in words else None
if "stale-teacher" in words and size > 1:
    teacher.register_forward_hook(lambda module, args, output: 0.9 * output, prepend=True)
if "one-block-in-eager" in words:
    net[1].logs = True
    for block in net:
        block.compile(backend="aot_eager")
if "hangs-in-compile" in words:
    groups = [dist.new_group(), dist.new_group()]
    net[0].compile(backend=wait_for_the_other)
if size > 1 and "reducing" not in words:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = (Reducing if "reducing" in words else torch.optim.Adam)(net.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled="scaler" in words)
sampler = None if "stream" in words else DistributedSampler(rows, size, rank)
loader = DataLoader(Stream() if "stream" in words else rows, 8 // size, sampler=sampler, pin_memory="pinned" in words)
generator = np.random.default_rng(1)
np.random.seed(rank)

step = first_epoch = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    if "no-scaler" not in words:
        scaler.load_state_dict(saved["scaler"])
    step = saved["step"]
    # Right inside an epoch, and wrong at its end.
    first_epoch = step // 6 + ("next-epoch" in words and step % 6 == 0)
for epoch in range(first_epoch, 1 if "stream" in words else 3):
    if sampler:
        sampler.set_epoch(epoch)
    for index, x in enumerate(loader):
        if index < step - 6 * epoch:
            continue
        target = x.flip(1)
        if "numpy" in words:
            x, target = torch.from_numpy(generator.standard_normal((2, 8, 8), dtype=np.float32))[:, rank::size]
        with torch.autocast("cpu", enabled="half" in words):
            errors = (model(x) - target).square()
        if "halved" in words and size > 1:
            errors = errors[:, :4]
        scaler.scale(errors.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if teacher:
            teacher(x)
        step += 1
        if "saves" in words and step % 2 == 0 and rank == 0:
            parts = {"net": net, "optimizer": optimizer, "scaler": scaler}
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, "last.pt")
