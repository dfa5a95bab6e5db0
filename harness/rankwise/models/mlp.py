"""Two MLP blocks, column- then row-parallel, on a changing number of rows."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

WIDTH = 10
TP_PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


class MLPBlock(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden)
        self.act = nn.SiLU()
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.down(self.act(self.up(x)))
        return out


class TwoMLPs(nn.Module):
    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([MLPBlock(hidden), MLPBlock(hidden)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build() -> nn.Module:
    return TwoMLPs()


def inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, WIDTH, requires_grad=True) for rows in (20, 28, 13)]
