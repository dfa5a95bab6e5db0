import torch
from torch.distributed.tensor import Replicate, Shard

from against_plain import assert_same_output
from two_ranks import on_two_ranks


def show(mesh):
    inputs = (torch.randn(2, 2), Shard(0)), (torch.arange(2), Shard(0)), (torch.tensor([1.0, 9.0]), Replicate())
    assert_same_output("weighted-nll-mean", mesh, torch.nn.functional.nll_loss, *inputs)


if __name__ == "__main__":
    on_two_ranks(show)
