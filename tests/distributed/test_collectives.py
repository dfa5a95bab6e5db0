"""Which collectives the compiled graphs hold, and that every rank issues the same ones in the same order."""

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from rankwise.internals.flight_recorder import recorded_collectives
from rankwise.internals.startup import backend_of
from rankwise.models import mlp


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


def run_and_record(model, device):
    """The collectives that one forward and backward issue, after checking that all ranks agree on them."""
    backend = backend_of(dist.get_backend(), device.type)
    before = len(recorded_collectives(backend))
    model(torch.randn(6, mlp.WIDTH, device=device, requires_grad=True)).square().sum().backward()
    issued = [(kind_of(name), group) for name, group in recorded_collectives(backend)[before:]]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, issued)
    assert everyone == [issued] * dist.get_world_size()
    return issued


@pytest.mark.ranks(tp=2)
def test_tensor_parallel_block(mesh, device):
    from expecttest import assert_expected_inline

    lines = []
    model = parallelize_module(mlp.TwoMLPs().to(device), mesh, mlp.TP_PLAN)
    issued = run_and_record(torch.compile(model.blocks[0], backend=recording_backend(lines), fullgraph=True), device)
    assert_expected_inline(
        "".join(lines),
        """\
forward: all_reduce [6, 10]
backward: all_reduce [6, 10]
""",
    )
    assert [kind for kind, _ in issued] == ["all_reduce"] * 2


@pytest.mark.ranks(dp=2, tp=2)
def test_2d_model(mesh, device):
    from expecttest import assert_expected_inline

    lines = []
    backend = recording_backend(lines)
    model = parallelize_module(mlp.TwoMLPs().to(device), mesh["tp"], mlp.TP_PLAN)
    for index, block in enumerate(model.blocks):
        compiled = torch.compile(checkpoint_wrapper(block), backend=backend, fullgraph=True)
        model.blocks[index] = fully_shard(compiled, mesh=mesh["dp"])
    issued = run_and_record(fully_shard(model, mesh=mesh["dp"]), device)
    assert_expected_inline(
        "".join(dict.fromkeys(lines)),
        """\
forward: all_reduce [6, 10]
backward: all_reduce [6, 10]
""",
    )
    # Gloo has no reduce-scatter of its own, and records the all-reduce that stands in for it.
    steps = ["reduce" if group == "mesh_dp" and "reduce" in kind else kind for kind, group in issued]
    assert_expected_inline(
        "".join(f"{group}: {step}\n" for step, (_, group) in zip(steps, issued, strict=True)),
        """\
mesh_dp: all_gather
mesh_tp: all_reduce
mesh_dp: all_gather
mesh_tp: all_reduce
mesh_dp: all_gather
mesh_dp: all_gather
mesh_tp: all_reduce
mesh_dp: reduce
mesh_tp: all_reduce
mesh_dp: reduce
""",
    )
