import torch
from torch.distributed.tensor import DTensor, Partial

from against_plain import assert_same
from two_ranks import on_two_ranks


def show(mesh):
    terms = DTensor.from_local(torch.tensor([(torch.nan, 5.0)[mesh.get_rank()], 1.0]), mesh, [Partial()])
    assert_same("nansum-partial", terms.nansum(), terms.full_tensor().nansum())


if __name__ == "__main__":
    on_two_ranks(show)
