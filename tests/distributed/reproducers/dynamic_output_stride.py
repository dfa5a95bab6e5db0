import torch
from torch.distributed.tensor import Replicate

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    x = place(torch.randn(3, 10), mesh, Replicate())
    doubled = torch.compile(lambda x: x * 2, backend="aot_eager", dynamic=True)(x)
    assert doubled.stride() == (x * 2).stride(), f"dynamic-output-stride: {doubled.stride()}"


if __name__ == "__main__":
    on_two_ranks(show)
