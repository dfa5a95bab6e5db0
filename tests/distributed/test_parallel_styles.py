"""Tensor-parallel styles beyond column and row, uneven shards, marked sizes and randomness."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from known import known_bug
from rankwise import assert_parity
from rankwise.models import llama, mlp

BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.periodic)])


def tokens():
    return [torch.randint(llama.VOCABULARY, (3, 6))]


class EmbeddingIntoBlocks(mlp.TwoMLPs):
    def __init__(self, between):
        super().__init__()
        self.embed, self.between = nn.Embedding(llama.VOCABULARY, mlp.WIDTH), between

    def forward(self, ids):
        return super().forward(self.between(self.embed(ids)))


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize(
    ("style", "between"),
    [
        pytest.param(RowwiseParallel(input_layouts=Replicate()), nn.Tanh(), id="vocabulary"),
        pytest.param(ColwiseParallel(output_layouts=Replicate()), nn.Tanh(), id="width", marks=pytest.mark.periodic),
        pytest.param(
            RowwiseParallel(input_layouts=Replicate()),
            nn.Identity(),
            id="straight-into-block",
            marks=known_bug("pending-collective-input"),
        ),
    ],
)
def test_sharded_embedding(mesh, style, between):
    plan = mlp.TP_PLAN | {"embed": style}
    recipe = {"ac": "none", "dynamic": "off", "backend": "aot_eager"}
    assert_parity(lambda: EmbeddingIntoBlocks(between), tokens, mesh=mesh, tp_plan=plan, **recipe)


class Residual(mlp.MLPBlock):
    def __init__(self):
        super().__init__(hidden=16)
        self.norm = nn.LayerNorm(mlp.WIDTH)

    def forward(self, x):
        return x + super().forward(self.norm(x))


@pytest.mark.ranks(dp=2, tp=2)
@BACKENDS
@pytest.mark.parametrize(
    ("dynamic", "lengths"),
    [
        pytest.param("off", [6], id="static"),
        pytest.param("off", [7], id="uneven", marks=[known_bug("uneven-sequence-view"), pytest.mark.periodic]),
        pytest.param("auto", [6, 12, 8], id="dynamic", marks=pytest.mark.periodic),
    ],
)
def test_sequence_parallel(mesh, backend, dynamic, lengths):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    assert_parity(
        Residual,
        lambda: [torch.randn(3, length, mlp.WIDTH, requires_grad=True) for length in lengths],
        mesh=mesh,
        tp_plan=plan,
        shard_inputs=lambda x, mesh: distribute_tensor(x, mesh["tp"], [Shard(1)]),
        dynamic=dynamic,
        backend=backend,
    )


@pytest.mark.ranks(dp=2, tp=2)
@BACKENDS
@pytest.mark.periodic
def test_loss_parallel(mesh, backend):
    def next_token_loss(logits):
        assert not isinstance(logits, DTensor) or logits.placements == (Shard(2),)
        targets = torch.arange(18, device=logits.device) * 5 % llama.VOCABULARY
        return cross_entropy(logits.flatten(0, 1), targets)

    assert_parity(
        lambda: llama.Decoder(layers=1),
        tokens,
        mesh=mesh,
        tp_plan=llama.TP_PLAN | {"head": ColwiseParallel(use_local_output=False)},
        parallelize=llama.parallelize,
        loss=next_token_loss,
        context=loss_parallel,
        ac="none",
        dynamic="off",
        backend=backend,
    )


@pytest.mark.ranks(dp=3)
@pytest.mark.parametrize("fsdp", ["fsdp1", "fsdp2"])
@pytest.mark.periodic
def test_uneven_data_parallel_shards(mesh, fsdp):
    assert_parity(lambda: mlp.TwoMLPs(7), mlp.inputs, mesh=mesh, data_parallel=fsdp, dynamic="on", backend="aot_eager")


@pytest.mark.ranks(tp=2)
@BACKENDS
def test_uneven_tensor_parallel_shards(mesh, backend):
    # The activation stays a DTensor: from a local tensor alone, the uneven global size cannot be known.
    plan = mlp.TP_PLAN | {"blocks.*.up": ColwiseParallel(use_local_output=False)}
    assert_parity(lambda: mlp.TwoMLPs(7), lambda: mlp.inputs()[:1], mesh=mesh, tp_plan=plan, backend=backend)


@pytest.mark.ranks(dp=2, tp=2)
@BACKENDS
@pytest.mark.periodic
def test_mark_dynamic_compiles_once(mesh, backend):
    def marked():
        # FSDP2 hands a block new tensors, without the mark, in place of inputs that need a gradient.
        calls = [x.detach() for x in mlp.inputs()[:2]]
        for x in calls:
            torch._dynamo.mark_dynamic(x, 0)
        return calls

    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    proof = assert_parity(lambda: mlp.MLPBlock(16), marked, mesh=mesh, tp_plan=plan, backend=backend).proof
    assert (proof.graphs, proof.dynamic_shapes) == (1, "proven")


@pytest.mark.ranks(dp=2)
@pytest.mark.parametrize(
    ("backend", "scope"),
    [
        pytest.param("eager", "block", marks=known_bug("eager-backend-redraws-dropout")),
        ("eager", "inner"),
        ("aot_eager", "block"),
        ("aot_eager", "inner"),
        pytest.param("inductor", "block", marks=pytest.mark.periodic),
        pytest.param("inductor", "inner", marks=pytest.mark.periodic),
    ],
)
def test_recomputation_repeats_the_dropout_mask(mesh, scope, backend):
    def build():
        return nn.Sequential(nn.Linear(mlp.WIDTH, 16), nn.Dropout(0.4), nn.Linear(16, 4))

    verdict = assert_parity(build, mlp.inputs, mesh=mesh, compile_scope=scope, dynamic="on", backend=backend)
    assert "randomness: on, with the same seed in every stage" in verdict.notes


@pytest.mark.ranks(dp=2, tp=2)
@BACKENDS
@pytest.mark.periodic
def test_dynamic_dimensions_that_are_equal_at_first(mesh, backend):
    """Dynamo gives equal sizes one symbol, and must compile again when they part."""

    class Scores(mlp.MLPBlock):
        def forward(self, queries, keys):
            return super().forward(queries) @ keys.T

    sharded, plain = (seeded(lambda: Scores(16), mesh.device_type) for _ in range(2))
    parallelize_module(sharded, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    sharded.compile(backend=backend, dynamic=True, fullgraph=True)
    fully_shard(sharded, mesh=mesh["dp"])
    for sizes in ((6, 6), (12, 12), (6, 12), (mlp.WIDTH, mlp.WIDTH)):
        inputs = [rows(size, mesh.device_type, seed) for seed, size in enumerate(sizes)]
        results = [model(*inputs) for model in (sharded, plain)]
        torch.testing.assert_close(*results)
        sum(result.square().mean() for result in results).backward()
        assert_same_gradients(sharded, plain)
    assert graphs_compiled() == 2


@pytest.mark.ranks(tp=2)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_styles_that_prepare_inputs_and_outputs(mesh, device, rank, by_keyword):
    class Scaled(mlp.MLPBlock):
        def forward(self, x, scale):
            return super().forward(x) * scale, scale

    sharded, plain = (seeded(lambda: Scaled(16), device) for _ in range(2))
    if by_keyword:
        inputs = {"input_kwarg_layouts": {"x": Shard(0)}, "desired_input_kwarg_layouts": {"x": Replicate()}}
    else:
        inputs = {"input_layouts": (Shard(0), None), "desired_input_layouts": (Replicate(), None)}
    style = PrepareModuleInputOutput(
        **inputs, output_layouts=(Replicate(), None), desired_output_layouts=(Shard(1), None)
    )
    parallelize_module(
        parallelize_module(sharded, mesh, style), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    x = rows(6, device, 0).requires_grad_()
    own = x.detach().chunk(2)[rank].requires_grad_()
    (result, scale), (expected, _) = sharded(x=own, scale=3) if by_keyword else sharded(own, 3), plain(x, 3)
    (result.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close((result, own.grad, scale), (expected.chunk(2, 1)[rank], x.grad.chunk(2)[rank], 3))
    assert_same_gradients(sharded, plain)
