"""A user's operator and sharding rule, for `rankwise ops`. MISTAKE chooses the fault."""

import os

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

M = set(os.environ.get("MISTAKE", "none").split(","))


@torch.library.custom_op("own::total", mutates_args=())
def total(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)


@torch.library.custom_op("own::total_back", mutates_args=())
def total_back(g: torch.Tensor, dim: int) -> torch.Tensor:
    return g.flip(dim).cumsum(dim).flip(dim)


for op in (total, total_back):
    op.register_fake(lambda x, dim: torch.empty_like(x))
total.register_autograd(
    lambda c, g: (total_back(g, c.dim), None), setup_context=lambda ctx, inputs, output: setattr(ctx, "dim", inputs[1])
)


def rule(wrong):
    def strategies(x, dim):
        if "typo" in M or ("typo-if-sharded" in M and x.placements[0].is_shard()):
            dim = dim % x.shape  # Meant x.ndim. TypeError: unsupported operand type(s)
        return [
            ([p], [p, None])
            for p in (Replicate(), Partial(), *(Shard(d) for d in range(x.ndim) if wrong or d != dim % x.ndim))
        ]

    return strategies


if "no-rule" not in M:
    register_sharding(torch.ops.own.total.default)(rule("wrong" in M))
if "no-backward-rule" not in M:
    register_sharding(torch.ops.own.total_back.default)(rule("wrong-backward" in M))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.Dropout(0.1 if "dropout" in M else 0.0)

    def forward(self, x, dim):
        y = total(x, dim)
        return (y, self.drop(x)) if "dropout" in M else y.floor() if "floor" in M else y


build = Model


def inputs():
    x = torch.randn(6, 4) * (1e-9 if "tiny" in M else 1)
    x = torch.arange(24.0).reshape(6, 4) if "floor" in M else x
    return [(x.requires_grad_(not M & {"no-grad", "tiny", "floor"}), 1)]
