"""For tests that compile a function of DTensors: the compiler, the comparison with plain tensors, and the graphs."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from against_one_process import whole
from rankwise.operators.placing import place

PLACEMENTS = {"shard0": Shard(0), "shard1": Shard(1), "replicate": Replicate(), "partial": Partial()}


def compiled(function, **options):
    """One graph, with a traced backward and no code generation, unless `options` say otherwise."""
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def values(mesh, size=(4, 6), seed=0):
    """The same on every rank."""
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(mesh.device_type)


def assert_agrees(function, plain, mesh, *placements, size=(4, 6), incoming=None):
    """`function` on a DTensor gives the value and gradient of `plain` on the whole tensor. Returns that DTensor."""
    reference = values(mesh, size).requires_grad_()
    x = place(reference, mesh, list(placements))
    result, expected = function(x), plain(reference)
    assert result.shape == expected.shape
    torch.testing.assert_close(whole(result.detach()), expected.detach())
    gradient = values(mesh, expected.shape, seed=1)
    expected.backward(gradient)
    if isinstance(result, DTensor):
        gradient = place(gradient, mesh, incoming or [Replicate()] * mesh.ndim)
    result.backward(gradient)
    torch.testing.assert_close(x.grad.full_tensor(), reference.grad)
    return x


def recording_backend(lines):
    """Notes each graph's collectives by kind and size: operator names and waits differ between versions."""

    def compiler(direction):
        def record(graph, inputs):
            for node in graph.graph.nodes:
                if "c10d" in str(node.target) and (kind := kind_of(str(node.target))):
                    lines.append(f"{direction}: {kind} {list(node.args[0].meta['val'].shape)}\n")
            return make_boxed_func(graph.forward)

        return record

    compilers = {"fw_compiler": compiler("forward"), "bw_compiler": compiler("backward")}
    return aot_autograd(**compilers, partition_fn=min_cut_rematerialization_partition)


def kind_of(name):
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
    return next((kind for kind in kinds if kind.replace("_", "") in name.replace("_", "")), None)
