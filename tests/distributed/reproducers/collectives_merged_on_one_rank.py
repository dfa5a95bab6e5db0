import torch
import torch.distributed as dist
from functorch.compile import min_cut_rematerialization_partition, nop
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import Replicate, Shard

from against_plain import place
from two_ranks import on_two_ranks


def show(mesh):
    def compare_ranks(graph, inputs):
        """To run this backward would hang."""
        counts = [None, None]
        dist.all_gather_object(counts, sum("all_gather" in str(node.target) for node in graph.graph.nodes))
        if counts[0] != counts[1]:
            raise RuntimeError(f"the ranks' backward graphs have {counts} all-gathers")
        return nop(graph, inputs)

    backend = aot_autograd(fw_compiler=nop, bw_compiler=compare_ranks, partition_fn=min_cut_rematerialization_partition)

    @torch.compile(backend=backend, dynamic=True)
    def add(x, y):
        return (x.redistribute(placements=[Replicate()]) + y.redistribute(placements=[Shard(0)])) * 2

    x, y = (place(torch.randn(13, 4, requires_grad=True), mesh, Replicate()) for _ in range(2))
    add(x, y).backward(place(torch.randn(13, 4), mesh, Replicate()))


if __name__ == "__main__":
    on_two_ranks(show)
