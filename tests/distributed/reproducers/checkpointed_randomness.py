import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from two_ranks import on_two_ranks


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        heads = self.up(x)[:, None]
        # It counts as a random operator even without dropout.
        return self.down(nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0])


def show(mesh):
    model = parallelize_module(Attention(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    compiled = torch.compile(checkpoint_wrapper(model), backend="aot_eager")
    compiled(torch.randn(3, 6, 8, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
