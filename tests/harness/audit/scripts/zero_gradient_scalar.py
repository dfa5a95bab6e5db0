"""Healthy. A learned scalar scales a tensor just before an RMS norm, so its exact gradient is about zero.
Eager and compiled both give rounding dust for it (run the script to see), many orders below the other gradients.

    rankwise audit -- python zero_gradient_scalar.py

Right answer: pass, with the scalars listed as too noisy.
"""

import torch
import torch.nn.functional as F


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64)
        self.gain = torch.nn.Parameter(torch.full((1,), 0.2))

    def forward(self, tokens):
        h = 30 * self.embed(tokens)
        return F.cross_entropy(self.head(F.rms_norm(h - self.gain * h, (32,))), (tokens + 1) % 64)


torch.manual_seed(0)
net = Net()
fast = torch.compile(net)
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(50):
    fast(torch.randint(64, (16,))).backward()
    if step % 10 == 0:
        print(step, net.gain.grad.item(), net.head.weight.grad.abs().max().item())
    opt.step()
    opt.zero_grad()
