"""Healthy tensor parallelism by hand: each rank holds a plain slice of the hidden layer. One process holds it all."""

import os

import torch
import torch.distributed as dist

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
whole_up, whole_down = torch.randn(8, 6) / 3, torch.randn(6, 8) / 3


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(whole_up.chunk(size, 0)[rank].clone())
        self.down = torch.nn.Parameter(whole_down.chunk(size, 1)[rank].clone())

    def forward(self, x):
        part = (x @ self.up.T).tanh() @ self.down.T
        total = part.detach().clone()
        if size > 1:
            dist.all_reduce(total)
        return part + (total - part.detach())  # the sum forward, the identity backward


net = Net()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(5):
    x = torch.randn(4, 6)
    loss = (net(x) - x.flip(1)).square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
print(f"last loss {loss.item():.6f}")  # the same in one process and in two
