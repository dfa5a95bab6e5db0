"""Tensor parallelism as in Megatron: plain slices of the weights, a fused projection, and explicit collectives."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

WIDTH, HIDDEN = 12, 22


class SlicedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate_and_up = nn.Linear(WIDTH, 2 * HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.tp: DeviceMesh | None = None

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(x)
        if self.tp is not None:  # Backward sums the ranks' gradients.
            hidden = DTensor.from_local(hidden, self.tp, [Replicate()]).to_local(grad_placements=[Partial()])
        gate, up = self.gate_and_up(hidden).chunk(2, -1)
        hidden = self.down(nn.functional.silu(gate) * up)
        if self.tp is not None:
            hidden = DTensor.from_local(hidden, self.tp, [Partial()]).full_tensor()
        output: Tensor = x + hidden
        return output


class SlicedModel(nn.Module):
    def __init__(self, blocks: int = 2) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(SlicedBlock() for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build() -> nn.Module:
    return SlicedModel()


def inputs() -> list[Tensor]:
    return [torch.randn(rows, WIDTH, requires_grad=True) for rows in (9, 17, 14)]


def parallelize(model: Any, mesh: DeviceMesh) -> nn.Module:
    tp = mesh["tp"]

    def own(weight: Tensor, dim: int) -> Tensor:
        """This rank's share of the hidden units, padded so that all ranks' are equal."""
        padding = weight.narrow(dim, 0, -HIDDEN % tp.size()) * 0
        return torch.cat([weight, padding], dim).chunk(tp.size(), dim)[tp.get_local_rank()].detach().clone()

    for block in model.blocks:
        block.tp = tp if tp.size() > 1 else None
        for name, weight in list(block.gate_and_up.named_parameters()):
            setattr(block.gate_and_up, name, nn.Parameter(torch.cat([own(half, 0) for half in weight.chunk(2)])))
        block.down.weight = nn.Parameter(own(block.down.weight, 1))
    result: nn.Module = model
    return result
