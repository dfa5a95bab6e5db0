import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from two_ranks import on_ranks


def show(_):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = DTensor.from_local(torch.ones(4, 2, device=device), DeviceMesh(device, [0]), [Shard(0)])
    torch.compile(torch.rand_like, backend="aot_eager", fullgraph=True)(x)


if __name__ == "__main__":
    on_ranks(1, show)
