import torch
from torch.distributed.tensor import Partial, Replicate

from against_plain import assert_same, place
from two_ranks import on_two_ranks


def show(mesh):
    compiler = torch.compile(backend="aot_eager", dynamic=False)
    double = compiler(lambda x: x * 2)
    for incoming in (Replicate(), Partial()):
        x = place(torch.randn(4, 8, requires_grad=True), mesh, Replicate())
        output = double(x)
        whole = torch.randn(4, 8)
        gradient = place(whole, mesh, incoming)
        with torch._dynamo.compiled_autograd._enable(compiler):
            output.backward(gradient)
        assert_same("compiled-autograd-other-gradient", x.grad, whole * 2)


if __name__ == "__main__":
    on_two_ranks(show)
