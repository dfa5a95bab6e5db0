"""Expert parallelism: each ep rank has a batch and some of the experts, and tokens travel in two all-to-alls."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

MESH = "dp=2,ep=2"
WIDTH, HIDDEN, EXPERTS = 12, 20, 8


def exchanged(tokens: Tensor, ep: DeviceMesh, gathered: int, scattered: int) -> Tensor:
    return DTensor.from_local(tokens, ep, [Shard(gathered)]).redistribute(ep, [Shard(scattered)]).to_local()


class ExpertBlock(nn.Module):
    """Every expert has room for all tokens, so no size depends on the routing."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.router(x).softmax(-1).t()[:, :, None] * x
        if not (isinstance(self.up, DTensor) and isinstance(self.down, DTensor)):
            return x + ((tokens @ self.up).tanh() @ self.down).sum(0)
        ep = self.up.device_mesh
        results = (exchanged(tokens, ep, 1, 0) @ self.up.to_local()).tanh() @ self.down.to_local()
        return x + exchanged(results, ep, 0, 1).sum(0)


class ExpertModel(nn.Module):
    def __init__(self, blocks: int = 2) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ExpertBlock() for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build() -> nn.Module:
    return ExpertModel()


def inputs() -> list[Tensor]:
    return [torch.randn(rows, WIDTH, requires_grad=True) for rows in (9, 17, 14)]


def parallelize(model: Any, mesh: DeviceMesh) -> nn.Module:
    for block in model.blocks if "ep" in (mesh.mesh_dim_names or ()) else ():
        for name in ("up", "down"):
            setattr(block, name, nn.Parameter(distribute_tensor(getattr(block, name).detach(), mesh["ep"], [Shard(0)])))
    result: nn.Module = model
    return result
