import functools

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from two_ranks import on_two_ranks

PRODUCT = torch.ops.aten.addmm.default


class Checkpointed(nn.Sequential):
    def forward(self, x):
        keep_products = functools.partial(create_selective_checkpoint_contexts, [PRODUCT])
        for block in self:
            x = checkpoint(block, x, use_reentrant=False, context_fn=keep_products)
        return x


def show(mesh):
    repeated = []

    def in_backward(graph, inputs):
        repeated.extend(graph.graph.find_nodes(op="call_function", target=PRODUCT))
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        bw_compiler=in_backward,
        partition_fn=min_cut_rematerialization_partition,
    )
    model = Checkpointed(*(nn.Sequential(nn.Linear(600, 600), nn.GELU()) for _ in range(3)))
    run = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
    run(torch.randn(3, 600)).sum().backward()
    assert not repeated, "ddp-split-drops-policy"


if __name__ == "__main__":
    on_two_ranks(show)
