import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from functorch.compile import min_cut_rematerialization_partition, nop
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    in_backward = []

    def partition(*args, **kwargs):
        """To run this backward would hang."""
        forward, backward = min_cut_rematerialization_partition(*args, **kwargs)
        in_backward.extend(node for node in backward.graph.nodes if "all_gather" in str(node.target))
        return forward, backward

    def gather_columns(x):
        return funcol.all_gather_tensor(x.redistribute(mesh, [Shard(1)]).to_local(), 1, mesh)

    @torch.compile(backend=aot_autograd(fw_compiler=nop, partition_fn=partition), dynamic=True)
    def double(x):
        return checkpoint(gather_columns, x, use_reentrant=False) * 2

    double(place(torch.randn(4, 12, requires_grad=True), mesh, Shard(0)))
    counts = [None, None]
    dist.all_gather_object(counts, len(in_backward))
    if counts[0] != counts[1]:
        raise RuntimeError(f"the ranks recompute different collectives: backward has {counts} all-gathers")


if __name__ == "__main__":
    on_two_ranks(show)
