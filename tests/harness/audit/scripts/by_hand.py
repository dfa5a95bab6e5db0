"""What large models do by hand, or the same in one process: by_hand.py WORD...

fused         tensor parallelism with a fused, interleaved projection; with `own-start`, each rank draws its own slices
gathered      a contrastive loss over all ranks' features, in a script that forgets DDP and seeds by rank
wrapped       a wrapper that prefixes every name, and DDP
averaged      local SGD: no DDP, and the weights are averaged every 4 steps
in-step       an optimizer that reduces the gradients itself
powersgd      DDP with torch's PowerSGD hook
unfrozen      DDP, and a layer that is unfrozen at step 5
untied        DDP, and a tie that only one process has
logarithm     DDP, and a module that gives NaN at step 4
flaky         in one process: a small error in step 2, in the first run alone
"""

import os
import socket
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.nn.functional import all_gather

words = sys.argv[1:]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(rank if {"gathered", "own-start"} & {*words} else 0)
is_sliced = "fused" in words and size > 1


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, part):
        total = part.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient * (2 if "doubled" in words else 1)


class Scale(nn.Module):
    step = 0

    def forward(self, x):
        return x.log() if "logarithm" in words and self.step == 4 else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(6, 12, bias=False), nn.Linear(6, 6, bias=False), Scale()
        self.last = nn.Identity() if "fused" in words else nn.Linear(6, 6, bias=False)
        if "untied" in words:
            self.last.weight = self.down.weight if size == 1 else nn.Parameter(self.down.weight.detach().clone())
        if is_sliced:
            self.up.weight = nn.Parameter(
                torch.cat([half.chunk(size)[rank] for half in self.up.weight.detach().chunk(2)])
            )
            self.down.weight = nn.Parameter(self.down.weight.detach().chunk(size, 1)[rank].clone())

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        y = self.down(gate.sigmoid() * value)
        y = self.last(self.scale(Sum.apply(y) if is_sliced else y))
        return y @ torch.cat(all_gather(y))[:6] if "gathered" in words else y


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Reducing(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            dist.all_reduce(parameter.grad.div_(size))
        super().step()


def is_first_run():
    """Files are put back after each run, so this asks a server of the test's."""
    with socket.create_connection(("127.0.0.1", int(os.environ["COUNTER_PORT"]))) as connection:
        return connection.recv(1) == b"0"


model = net = Net()
net.last.requires_grad_("unfrozen" not in words)
if size > 1 and not {"fused", "gathered", "averaged", "in-step"} & {*words}:
    model = nn.parallel.DistributedDataParallel(Wrapper(net) if "wrapped" in words else net)
    if "powersgd" in words:
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2, 0.1), powerSGD_hook.powerSGD_hook)
optimizer = (Reducing if "in-step" in words else torch.optim.SGD)(net.parameters(), lr=0.05)
is_flaky = "flaky" in words and is_first_run()

for step in range(1, 13):
    net.scale.step = step
    if step == 5:
        net.last.requires_grad_(True)
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
    x = x if is_sliced else x.chunk(size)[rank]
    (model(x) - x.flip(1)).square().mean().backward()
    if is_flaky and step == 2:
        net.up.weight.grad[0, 0] += 1e-3
    optimizer.step()
    optimizer.zero_grad()
    for parameter in net.parameters() if "averaged" in words and step % 4 == 0 else ():
        dist.all_reduce(parameter.data.div_(size))
