"""What `check` does where a GPU's memory is short."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from rankwise import ParityError, UsageError, assert_parity
from rankwise.internals.switches import tf32_off
from rankwise.parity.budget import FreeGpuMemory, GpuBudget
from rankwise.parity.runs import builder
from rankwise.parity.storage import spill
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from small_models import scale_gradient

EAGER = {"ac": "none", "dynamic": "off", "backend": "eager"}
WIDTH, DEPTH = 128, 8
PLAN = {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()}


class Net(nn.Module):
    def __init__(self, dropout=0.0, last=lambda x: x):
        super().__init__()
        layers = lambda: (nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout), nn.Linear(WIDTH, WIDTH))  # noqa: E731
        self.blocks = nn.ModuleList(nn.Sequential(*layers()) for _ in range(DEPTH))
        self.last = last

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def inputs():
    return [torch.randn(2, WIDTH)]


def budget_for(mesh, **options):
    shape = MeshShape.of(dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)))
    return GpuBudget(Recipe.of(mesh=shape, **options), builder.size_of(Net()), [])


def limit_memory(capacity):
    from pretend_cuda.native import state

    state.capacity = int(capacity)


@pytest.fixture
def too_small_for_references(mesh):
    limit_memory(1.05 * budget_for(mesh).sharded_model())


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(builder, "LARGE", 10)
    monkeypatch.setattr(spill, "_MIN_BYTES", 1)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.ranks(dp=2), id="fsdp2"),
        pytest.param({"steps": 2, "data_parallel": "ddp"}, marks=pytest.mark.ranks(dp=2), id="ddp-steps"),
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.ranks(dp=2), id="bfloat16"),
        pytest.param({"reference": "joined"}, marks=pytest.mark.ranks(dp=2), id="joined"),
        pytest.param({}, marks=pytest.mark.ranks(tp=2), id="tp"),
    ],
)
def test_the_estimate_is_above_the_peak_and_within_twice_that(as_if_large, mesh, rank, options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    # The worst case: dropout brings a second pair of references, but in bfloat16 a model without it does.
    dropout = 0.0 if "dtype" in options else 0.1
    assert_parity(lambda: Net(dropout), inputs, mesh=mesh, tp_plan=PLAN, **EAGER, **options)
    budget = budget_for(mesh, **options)
    assert 1 <= (budget.sharded_model() + budget.references(rank)) / torch.cuda.max_memory_allocated() <= 2


@pytest.mark.ranks(dp=2)
@pytest.mark.parametrize("options", [{}, {"steps": 1, "dtype": "bfloat16"}], ids=["float32", "bfloat16-steps"])
def test_references_on_the_cpu_pass_a_healthy_model_with_dropout(as_if_large, mesh, options):
    limit_memory(1.05 * budget_for(mesh, **options).sharded_model())
    verdict = assert_parity(lambda: Net(0.1), inputs, mesh=mesh, **EAGER, **options)
    assert "the references ran on the CPU" in str(verdict)
    assert "with randomness off" in str(verdict)


@pytest.mark.ranks(dp=2)
def test_references_on_the_cpu_catch_a_small_fault(too_small_for_references, mesh):
    with pytest.raises(ParityError, match=r"(?s)mismatch in the compiled stage.*references ran on the CPU"):
        assert_parity(Net, inputs, mesh=mesh, **EAGER | {"backend": scale_gradient(1.002)})


@pytest.mark.ranks(dp=1)
def test_beside_references_on_the_cpu_tf32_is_off(too_small_for_references, mesh):
    torch.set_float32_matmul_precision("high")
    seen = set()

    def note_flags(x):
        if x.is_cuda:
            seen.add((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return x

    assert_parity(lambda: Net(last=note_flags), inputs, mesh=mesh, **EAGER)
    assert seen == {(False, False)}
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)


@pytest.mark.ranks(1)
def test_tf32_is_switched_off_however_it_was_switched_on():
    flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    torch.backends.fp32_precision = "tf32"
    with tf32_off():
        assert [flag.fp32_precision for flag in flags] == ["ieee"] * 3
    assert [flag.fp32_precision for flag in flags] == ["tf32"] * 3


def in_autocast(x):
    with torch.autocast("cuda", torch.bfloat16):
        return x @ x.T


@pytest.mark.ranks(dp=1)
@pytest.mark.parametrize(
    ("last", "context", "words"),
    [
        (lambda x: x * torch.ones(WIDTH, device="cuda"), None, "the model fails there"),
        (in_autocast, None, "uses CUDA's autocast"),
        (lambda x: x, lambda: torch.autocast("cuda", torch.bfloat16), "uses CUDA's autocast"),
    ],
    ids=["own device", "autocast inside", "autocast around"],
)
def test_what_the_cpu_cannot_repeat_is_refused(too_small_for_references, mesh, last, context, words):
    with pytest.raises(UsageError, match=rf"need about .* MiB are free\. They cannot run on the CPU .*{words}"):
        assert_parity(lambda: Net(last=last), inputs, mesh=mesh, context=context, **EAGER)


@pytest.mark.ranks(dp=2)
def test_one_gpu_that_is_too_small_is_refused_on_all_ranks(mesh, rank):
    if rank == 1:
        limit_memory(1 << 20)
    with pytest.raises(UsageError, match=r"need about 2\.8 MiB on one GPU even with .* but 1\.0 MiB are free"):
        assert_parity(Net, inputs, mesh=mesh, **EAGER)


@pytest.mark.ranks(1)
def test_running_out_where_the_estimate_does_not_reach_is_no_internal_error():
    def build():
        net = Net()
        net.register_buffer("table", torch.zeros(1 << 23))
        return net

    limit_memory(1 << 24)
    with pytest.raises(UsageError, match=r"ran out of memory in the reference stage .*Tried to allocate 33554432"):
        assert_parity(build, inputs, **EAGER)


def test_ranks_that_share_a_gpu_add_up():
    recipe, size = Recipe.of(mesh="dp=2"), builder.size_of(Net())
    free = 1.5 * GpuBudget(recipe, size, []).sharded_model()
    GpuBudget(recipe, size, [FreeGpuMemory("a", free), FreeGpuMemory("b", free)]).refuse_if_too_small()
    with pytest.raises(UsageError, match="even with the references on the CPU"):
        GpuBudget(recipe, size, [FreeGpuMemory("a", free), FreeGpuMemory("a", free)]).refuse_if_too_small()
