import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same_gradient
from two_ranks import on_two_ranks


def normalise(x, weight):
    return torch.nn.functional.layer_norm(x, (4,), weight)


def show(mesh):
    inputs = (torch.randn(2, 4), Replicate()), (torch.randn(4), Partial())
    assert_same_gradient("layer-norm-partial-weight", mesh, normalise, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
