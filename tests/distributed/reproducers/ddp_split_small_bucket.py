import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from two_ranks import on_two_ranks


def show(mesh):
    model = DistributedDataParallel(nn.TransformerEncoderLayer(4, 1, 4), bucket_cap_mb=0.5)
    torch.compile(model, backend="eager")(torch.randn(3, 4))


if __name__ == "__main__":
    on_two_ranks(show)
