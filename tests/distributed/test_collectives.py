"""Which collectives the compiled graphs hold, and that every rank issues the same ones in the same order."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._functorch import partitioners
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from compiled import assert_agrees, compiled, kind_of, recording_backend
from known import known_bug
from pinned import assert_expected_inline
from rankwise.internals.flight_recorder import recorded_collectives
from rankwise.internals.startup import backend_of
from rankwise.models import mlp
from rankwise.records.known_bugs import known_bugs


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


def save_collectives(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "c10d" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE


# How a region is called, and how many all-gathers its backward then repeats.
REGIONS = {
    "plain": (lambda region, x: region(x), 0),
    "checkpointed": (lambda region, x: checkpoint(region, x, use_reentrant=False), 1),
    "collectives_saved": (
        lambda region, x: checkpoint(
            region,
            x,
            use_reentrant=False,
            context_fn=functools.partial(create_selective_checkpoint_contexts, save_collectives),
        ),
        0,
    ),
}


@pytest.mark.ranks(tp=2)
@pytest.mark.parametrize("name", REGIONS)
def test_backward_repeats_a_collective_only_if_a_checkpoint_asks(mesh, name):
    call, repeats = REGIONS[name]
    lines = []

    def gathered_sine(x):
        return call(lambda x: x.redistribute(mesh, [Replicate()]).sin(), x)

    assert_agrees(compiled(gathered_sine, backend=recording_backend(lines)), torch.sin, mesh, Shard(0))
    assert lines == ["forward: all_gather [2, 6]\n"] + ["backward: all_gather [2, 6]\n"] * repeats


@pytest.mark.ranks(tp=2)
@pytest.mark.parametrize("workaround", [True, pytest.param(False, marks=known_bug("memory-budget-meets-mesh"))])
def test_a_small_memory_budget_still_saves_a_collectives_result(mesh, workaround):
    lines = []
    settings = {"activation_memory_budget": 0.01}
    if workaround and known_bugs()["memory-budget-meets-mesh"].affects(torch.__version__):
        settings["unsafe_treat_script_objects_as_zero_size"] = True
    function = compiled(lambda x: x.full_tensor().sin().sin(), backend=recording_backend(lines))
    with torch._functorch.config.patch(settings):
        assert_agrees(function, lambda x: x.sin().sin(), mesh, Shard(0))
    assert lines == ["forward: all_gather [2, 6]\n"]


@pytest.mark.ranks(tp=2)
def test_ranks_can_agree_on_what_backward_gets(mesh, monkeypatch):
    agree = partitioners._sync_decision_cross_ranks
    can_deadlock = known_bugs()["gloo-under-python-dispatcher"].affects(torch.__version__)
    agreed = []

    def agree_without_deadlock(*args):
        with no_python_dispatcher() if can_deadlock else contextlib.nullcontext():
            saved = agree(*args)
        agreed.append([node.name for node in saved])
        return saved

    monkeypatch.setattr(partitioners, "_sync_decision_cross_ranks", agree_without_deadlock)
    function = compiled(lambda local: DTensor.from_local(local.sin(), mesh, [Shard(0)]).full_tensor().cos())
    with torch._functorch.config.patch(_sync_decision_cross_ranks=True):
        assert_agrees(lambda x: function(x.to_local()), lambda x: x.sin().cos(), mesh, Shard(0))
    everyone = [None, None]
    dist.all_gather_object(everyone, agreed)
    assert len(agreed) == 1
    assert everyone == [agreed, agreed]
