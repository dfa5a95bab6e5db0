import torch
from torch import nn

from two_ranks import on_two_ranks


def show(mesh):
    used, side = nn.Linear(4, 4), nn.Linear(4, 4)
    both = torch.compile(lambda x: (used(x), side(x)), backend="aot_eager")
    both(torch.randn(3, 4))[0].sum().backward()
    assert side.weight.grad is None, "unused-output-gets-zeros: weight decay would now move an unused layer"


if __name__ == "__main__":
    on_two_ranks(show)
