import torch
from torch.distributed.tensor import DTensor, Shard

from two_ranks import on_two_ranks


def show(mesh):
    @torch.compile(backend="aot_eager", dynamic=True)
    def flatten(local):
        return DTensor.from_local(local, mesh, [Shard(0)]).view(-1).sin().full_tensor()

    flatten(torch.randn(4, 12, requires_grad=True)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
