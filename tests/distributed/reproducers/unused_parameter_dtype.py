import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from two_ranks import on_two_ranks


class Either(nn.ModuleList):
    def forward(self, x):
        return self[dist.get_rank()](x)


def show(mesh):
    model = nn.Sequential(Either(nn.Linear(4, 4) for _ in range(2)))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.set_reduce_scatter_unused_params(True)
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        model(torch.randn(3, 4)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
