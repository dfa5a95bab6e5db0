import torch
from torch.distributed._functional_collectives import all_gather_tensor_autograd

from two_ranks import on_two_ranks


def show(mesh):
    @torch.compiler.nested_compile_region
    def region(shard, x):
        return x @ all_gather_tensor_autograd(shard, 0, mesh.get_group())

    run = torch.compile(lambda shard, x: region(shard, x) * 2, backend="aot_eager", fullgraph=True)
    run(torch.randn(2, 4, requires_grad=True), torch.randn(3, 4)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
