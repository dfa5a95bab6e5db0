import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    def updated_variance(x, weight, mean, variance):
        torch.nn.functional.batch_norm(x, mean, variance, weight, weight, training=True)
        return variance

    inputs = [(whole, Replicate()) for whole in (torch.randn(4, 2), torch.ones(2), torch.zeros(2))]
    assert_same_output("running-statistics-lost", mesh, updated_variance, *inputs, (torch.ones(2), Partial()))


if __name__ == "__main__":
    on_two_ranks(show)
