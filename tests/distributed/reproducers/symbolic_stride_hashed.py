import torch
from torch import nn
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    norm = parallelize_module(nn.LayerNorm(7), mesh, SequenceParallel())
    run = torch.compile(lambda x: norm(x).to_local(), backend="aot_eager")
    for x in (torch.randn(3, 2, 8)[..., :7], torch.randn(3, 2, 7)):
        run(x.requires_grad_()).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
