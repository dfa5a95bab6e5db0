import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    issued = []

    def count(local, group_size, group_name):
        """To let the all-gathers run would hang."""
        issued.append("all_gather")
        return local.new_zeros(group_size * local.shape[0], *local.shape[1:])

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", count, "CPU")
    # The second rank's shard is empty. Forward has one all-gather, and so has backward.
    add = torch.compile(lambda x, y: (x.redistribute(mesh, [Shard(0)]) + y).full_tensor(), backend="inductor")
    add(place(torch.randn(1, 12, requires_grad=True), mesh, Replicate()), place(torch.randn(1, 12), mesh, Shard(0)))
    counts = [None, None]
    dist.all_gather_object(counts, len(issued))
    if counts[0] != counts[1]:
        raise RuntimeError(f"the ranks' forward graphs issue {counts} all-gathers")


if __name__ == "__main__":
    on_two_ranks(show)
