import torch
import torch.distributed as dist

from two_ranks import on_two_ranks


def show(mesh):
    def gather(x):
        parts = [torch.empty(()), torch.empty(())]
        dist.all_gather(parts, x)
        return parts

    gather(torch.ones(()))
    torch.compile(gather, backend="aot_eager")(torch.ones(()))


if __name__ == "__main__":
    on_two_ranks(show)
