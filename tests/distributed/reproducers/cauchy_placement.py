import torch
from torch.distributed.tensor import Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    drawn = place(torch.ones(1), mesh, Shard(0)).cauchy_()
    expected = place(torch.ones(1), mesh, drawn.placements[0])
    assert drawn.to_local().shape == expected.to_local().shape, "cauchy-placement"


if __name__ == "__main__":
    on_two_ranks(show)
