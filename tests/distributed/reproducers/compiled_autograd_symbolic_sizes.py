import torch
from torch.distributed.tensor import Replicate

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    compiler = torch.compile(backend="aot_eager", dynamic=True)
    output = compiler(lambda x: x * 2)(place(torch.randn(10, 8, requires_grad=True), mesh, Replicate()))
    gradient = place(torch.randn(10, 8), mesh, Replicate())
    with torch._dynamo.compiled_autograd._enable(compiler):
        output.backward(gradient)


if __name__ == "__main__":
    on_two_ranks(show)
