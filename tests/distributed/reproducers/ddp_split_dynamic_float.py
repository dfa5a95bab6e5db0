import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from two_ranks import on_two_ranks


class Sloped(nn.Sequential):
    def forward(self, x, slope):
        for layer in self:
            x = nn.functional.leaky_relu(layer(x), slope) * (1 - slope)
        return x


def show(mesh):
    model = DistributedDataParallel(Sloped(*(nn.Linear(512, 512) for _ in range(2))))
    compiled = torch.compile(model, backend="aot_eager")
    for slope in (0.25, 0.5):
        compiled(torch.randn(3, 512), slope).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
