"""A user's own operator and its sharding rule. The variable RULE chooses a rule, or a fault in the operator."""

import os
import time

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

RULE = os.environ.get("RULE", "right")
SLEPT = []


@torch.library.custom_op("own::running_total", mutates_args=())
def running_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    if x.shape == (2, 4):  # Of the uneven shards of five rows, the second rank's.
        if RULE == "raises":
            raise KeyError("planted")
        if RULE == "crashes":
            os.abort()
        if RULE == "hangs":
            time.sleep(600)
        if RULE == "slow" and not SLEPT:
            SLEPT.append(time.sleep(6))
    return x.cumsum(dim)


running_total.register_fake(lambda x, dim: torch.empty_like(x))
running_total.register_autograd(
    # The total from the other end, without flip: torch 2.11 has no sharding rule for that.
    lambda ctx, grad: (grad.sum(ctx.dim, keepdim=True) - running_total(grad, ctx.dim) + grad, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "dim", inputs[1]),
)


def rule(x, dim):
    free = [d for d in range(x.ndim) if d != dim % x.ndim or RULE == "shards its dim"]
    return [([p], [p, None]) for p in (Replicate(), Partial(), *map(Shard, free))]


if RULE != "none":
    register_sharding(torch.ops.own.running_total.default)(rule)
if RULE == "key lacks dim":
    propagator = torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator
    for table in (table for name, table in vars(propagator).items() if name.startswith("op_to_schema_info")):
        if torch.ops.own.running_total.default in table:
            table[torch.ops.own.running_total.default] = RuntimeSchemaInfo()


class Model(torch.nn.Module):
    def forward(self, x, dim):
        return running_total(x, dim)


build = Model


def inputs():
    return [(torch.randn(5, 4, requires_grad=True), 1)]
