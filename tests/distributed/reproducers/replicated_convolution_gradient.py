import torch
from torch.distributed.tensor import Replicate

from against_plain import assert_same_gradient
from two_ranks import on_two_ranks


def show(mesh):
    inputs = [(torch.randn(shape), Replicate()) for shape in ((2, 2, 1, 1), (1, 2, 2, 2), (2,))]

    def convolve(weight, image, bias):
        return torch.nn.functional.conv2d(image, weight, bias)

    assert_same_gradient("replicated-convolution-gradient", mesh, convolve, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
