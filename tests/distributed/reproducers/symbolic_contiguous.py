import torch
from torch.distributed.tensor import Shard, distribute_tensor

from two_ranks import on_two_ranks


def show(mesh):
    function = torch.compile(lambda x: (x * 2).transpose(0, 2).contiguous().transpose(0, 2), backend="aot_eager")
    for rows, length in ((3, 4), (5, 4), (2, 8)):
        x = distribute_tensor(torch.randn(rows, length, 8), mesh, [Shard(1)]).requires_grad_()
        function(function(x)).sum().backward()


if __name__ == "__main__":
    on_two_ranks(show)
