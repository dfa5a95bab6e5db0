"""A step counter on the module is a constant to the compiler: each step compiles anew, then all run eager
(pytorch 128319).
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        if FIXED:
            self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        else:
            self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.body(x)


net = Net()
model = torch.compile(DDP(net) if world > 1 else net, backend="aot_eager")
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
teacher = torch.randn(16, 4)
for _step in range(20):
    x = torch.randn(32, 16).chunk(world)[rank]
    F.cross_entropy(model(x), (x @ teacher).argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"RESULT rank {rank}: {torch._dynamo.utils.counters['stats']['unique_graphs']} graphs")
if world > 1:
    dist.destroy_process_group()
