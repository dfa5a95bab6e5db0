"""Context parallelism: each cp rank has a part of the sequence, and gathers the keys and the values."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.functional import scaled_dot_product_attention

MESH = "dp=2,cp=2"
WIDTH = 16


class ContextBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(x)
        queries, keys, values = self.query(hidden), self.key(hidden), self.value(hidden)
        if isinstance(x, DTensor):
            # Every rank's queries add to the gradient of all keys.
            keys, values = (each.redistribute(placements=[Replicate()]) for each in (keys, values))
            keys, values = keys.to_local(grad_placements=[Partial()]), values.to_local(grad_placements=[Partial()])
            mixed = scaled_dot_product_attention(queries.to_local()[None], keys[None], values[None])[0]
            mixed = DTensor.from_local(mixed, x.device_mesh, [Shard(0)])
        else:
            mixed = scaled_dot_product_attention(queries[None], keys[None], values[None])[0]
        output: Tensor = x + self.out(mixed)
        return output


class ContextModel(nn.Module):
    def __init__(self, blocks: int = 2) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ContextBlock() for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def build() -> nn.Module:
    return ContextModel()


def inputs() -> list[Tensor]:
    return [torch.randn(length, WIDTH) for length in (24, 40, 56)]


def parallelize(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """As replicas on cp, the weights get their gradients summed over it."""
    return distribute_module(model, mesh["cp"]) if "cp" in (mesh.mesh_dim_names or ()) else model


def shard_inputs(call: Tensor, mesh: DeviceMesh) -> Tensor:
    return distribute_tensor(call, mesh["cp"], [Shard(0)]) if "cp" in (mesh.mesh_dim_names or ()) else call
