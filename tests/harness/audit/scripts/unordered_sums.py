"""Healthy: under TP, each rank sums a replicated embedding's gradient in an order of its own, as a GPU's atomics do."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, tokens):
        ctx.tokens, ctx.shape = tokens, table.shape
        return table[tokens]

    @staticmethod
    def backward(ctx, gradient):
        order = torch.arange(len(ctx.tokens)).flip(0) if dist.get_rank() else torch.arange(len(ctx.tokens))
        return torch.zeros(ctx.shape).index_add_(0, ctx.tokens[order], gradient[order]), None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = (
            nn.Parameter(0.02 * torch.randn(64, 256)),
            nn.Linear(256, 32),
            nn.Linear(32, 16),
        )

    def forward(self, tokens):
        return self.down(self.up(Lookup.apply(self.table, tokens)).tanh())


net = parallelize_module(Net(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3, foreach=False)
for _ in range(6):
    (net(torch.randint(64, (512,))) - torch.randn(512, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
