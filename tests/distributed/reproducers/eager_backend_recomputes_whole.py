import torch

from compiled_block_recomputed_whole import all_reduces_in_backward, recomputed, tp_block
from two_ranks import on_two_ranks


def show(mesh):
    block = recomputed(tp_block(mesh))
    in_eager = all_reduces_in_backward(block)
    assert all_reduces_in_backward(torch.compile(block, backend="eager")) == in_eager, "eager-backend-recomputes-whole"


on_two_ranks(show)
