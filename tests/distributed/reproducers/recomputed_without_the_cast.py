import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from two_ranks import on_two_ranks


class Recomputed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)


def show(mesh):
    model = Recomputed()
    fully_shard(model.layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fully_shard(model, mesh=mesh)(torch.randn(2, 4)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
