import torch
import torch._functorch.config
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    torch._functorch.config.activation_memory_budget = 0.5
    x = place(torch.randn(4, 6, requires_grad=True), mesh, Shard(0))
    torch.compile(lambda x: x.sin().full_tensor().sin().sin(), backend="aot_eager")(x)


if __name__ == "__main__":
    on_two_ranks(show)
