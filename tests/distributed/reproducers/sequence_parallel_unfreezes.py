from torch import nn
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from two_ranks import on_two_ranks


def show(mesh):
    norm = parallelize_module(nn.LayerNorm(4).requires_grad_(False), mesh, SequenceParallel())
    assert not norm.weight.requires_grad, "sequence-parallel-unfreezes: the frozen weight now needs a gradient"


if __name__ == "__main__":
    on_two_ranks(show)
