import torch
import torch.distributed as dist

from two_ranks import on_two_ranks


def total(x):
    groups = {dist.GroupMember: dist.GroupMember.WORLD}
    dist.all_reduce(x, group=groups[dist.GroupMember])
    return x


def show(_):
    torch.compile(total, backend="aot_eager", fullgraph=True)(torch.ones(1))


if __name__ == "__main__":
    on_two_ranks(show)
