import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from two_ranks import on_two_ranks


def show(_):
    DTensor.from_local(torch.ones(4, 2), DeviceMesh("cpu", [0]), [Shard(0)]).max(1)


if __name__ == "__main__":
    on_two_ranks(show)
