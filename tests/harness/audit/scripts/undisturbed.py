"""Healthy, and full of what the agent's patches could break. `wrong` gives the compiler a faulty backend."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

with torch.device("meta"):
    assert torch.randn(2).is_meta


@torch.jit.script
def scripted_noise(x):
    return x + 0.01 * torch.randn_like(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 6), nn.Linear(6, 6)

    def forward(self, tokens):
        x = self.embed(tokens.long())
        return self.head(nn.Tanh()(x + torch.randn(6) * torch.empty_like(x).bernoulli_(0.5)))


def backend(graph, inputs):
    for node in graph.graph.nodes if "wrong" in sys.argv else ():
        node.target = torch.sigmoid if node.target is torch.tanh else node.target
    graph.recompile()
    return graph.forward


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


@torch.compile(backend=backend, fullgraph=True)
def loss_of(tokens, target):
    return (model(tokens) - target - 0.1 * torch.rand_like(target)).square().mean()


step = torch.compile(optimizer.step, backend="aot_eager")
for tokens in DataLoader(torch.randint(20, (40,)).to(torch.uint16), 8, shuffle=True):
    loss_of(tokens, scripted_noise(torch.randn(8, 6))).backward()
    step()
    optimizer.zero_grad()
