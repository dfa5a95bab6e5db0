"""FSDP, tensor parallelism, checkpointing and compile together, and the DTensor specs that this rests on."""

import copy
import itertools
import re

import pytest
import torch
from torch._dynamo.source import ConstantSource
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from known import fix_symbolic_sequence, known_bug
from pinned import assert_expected_inline
from rankwise import assert_parity
from rankwise.models import llama, mlp
from rankwise.records.known_bugs import known_bugs

RECIPES = [("fsdp1", "auto"), ("fsdp2", "auto"), ("fsdp2", "on")]
# The periodic job runs all the others.
DEFAULT_CELLS = [
    "aot_eager-fsdp1-auto-rows",
    "aot_eager-fsdp2-on-rows",
    "aot_eager-fsdp2-on-sequence",
    "aot_eager-fsdp2-on-sequence_with_known_fix",
    "inductor-fsdp2-on-rows",
    "aot_eager-fsdp2-off-llama_8b_on_512_simulated_ranks",
]
AT_SCALE = "llama_8b_on_512_simulated_ranks"
SEQUENCE_BUG = "tp-symbolic-sequence"


def changing_sequence():
    return [torch.randn(3, length, mlp.WIDTH, requires_grad=True) for length in (6, 12, 7)]


def headline_cell(backend, fsdp, dynamic, variant, fix=None, marks=()):
    name = f"{backend}-{fsdp}-{dynamic}-{variant}{'_with_known_fix' if fix else ''}"
    if name not in DEFAULT_CELLS:
        marks = [*marks, pytest.mark.periodic]
    return pytest.param(backend, fsdp, dynamic, variant, fix, id=name, marks=marks)


def headline_cells():
    """Where a known bug stops a cell, it runs again with the bug's fix, so that the bug hides no second fault."""
    for backend, (fsdp, dynamic) in itertools.product(("aot_eager", "inductor"), RECIPES):
        yield headline_cell(backend, fsdp, dynamic, "rows")
        yield headline_cell(backend, fsdp, dynamic, "sequence", marks=[known_bug(SEQUENCE_BUG)])
        if backend == "aot_eager" and known_bugs()[SEQUENCE_BUG].affects(torch.__version__):
            yield headline_cell(backend, fsdp, dynamic, "sequence", fix_symbolic_sequence)
    yield headline_cell("aot_eager", "fsdp2", "off", AT_SCALE, marks=[pytest.mark.ranks(dp=64, tp=8, simulate=True)])


def assert_llama_8b_fits(mesh, recipe):
    """Its figures are held against closed forms, since a simulation has no values."""
    sizes, layers, length = llama.OF_8B, 32, 8192
    verdict = assert_parity(
        lambda: llama.Decoder(layers, sizes),
        lambda: [torch.randint(sizes.vocabulary, (1, length))],
        mesh=mesh,
        tp_plan=llama.TP_PLAN,
        # Attention between TP layers cannot be recomputed inside a graph: see the bug checkpointed-randomness.
        **recipe | {"compile_scope": "inner", "dtype": "bfloat16", "max_memory": "80GiB"},
    )
    assert (verdict.simulated, verdict.proof.recomputed, verdict.usage.excess) == ((*range(8), 504), True, ())
    assert (verdict.proof.graph_breaks, verdict.proof.tp_parameters) == (0, 7 * layers + 2)
    sent = {each.kind: (each.count, each.bytes) for each in verdict.usage.compiled.collectives}
    reductions = 2 * layers + 1
    assert sent["tp", "forward", "all_reduce"] == (reductions, reductions * 2 * length * sizes.width)
    # Each tp rank has an eighth of the 8.03 billion parameters, and reduces their gradients in float32.
    assert sent["dp", "backward", "reduce_scatter"] == (layers + 1, pytest.approx(4 * 8.03e9 / 8, rel=0.005))


def assert_frugal(usage, rows):
    """The compiled model's collectives, and that its forward keeps only what lies between the blocks."""
    between_blocks = 4 * rows * mlp.WIDTH
    # Without recomputation, each block would keep two hidden activations too, of 8 columns on each rank.
    assert between_blocks <= usage.compiled.saved_bytes < between_blocks + 4 * rows * 8
    assert usage.excess == ()
    collectives = sorted(usage.compiled.collectives, key=lambda each: each.kind)
    sizes = {
        each: f"{each.bytes / between_blocks:g} activations" if each.axis == "tp" else f"{each.bytes} B"
        for each in collectives
    }
    assert_expected_inline(
        "".join(f"{each.axis} {each.phase}: {each.count} {each.op}, {sizes[each]}\n" for each in collectives),
        """\
dp backward: 2 all_gather, 1424 B
dp backward: 2 reduce_scatter, 1424 B
dp forward: 2 all_gather, 1424 B
tp backward: 2 all_reduce, 2 activations
tp forward: 2 all_reduce, 2 activations
""",
    )


class TestDTensorCompileE2E:
    @pytest.mark.ranks(dp=2, tp=2)
    @pytest.mark.parametrize(("backend", "fsdp", "dynamic", "variant", "fix"), list(headline_cells()))
    def test_2d_fsdp_tp_ac_compile(self, mesh, backend, fsdp, dynamic, variant, fix, record_property):
        if fix:
            fix()
        recipe = {"data_parallel": fsdp, "ac": "full", "compile_scope": "block", "dynamic": dynamic, "backend": backend}
        if variant == AT_SCALE:
            assert_llama_8b_fits(mesh, recipe)
            return
        inputs = changing_sequence if variant == "sequence" else mlp.inputs
        verdict = assert_parity(mlp.TwoMLPs, inputs, mesh=mesh, tp_plan=mlp.TP_PLAN, **recipe)
        proof = verdict.proof
        assert (proof.dynamic_shapes, proof.graph_breaks, proof.tp_parameters) == ("proven", 0, 8)
        assert proof.recomputed
        assert_frugal(verdict.usage, rows=36 if variant == "sequence" else 28)
        record_property("proven", "FSDP + TP + checkpointing + compile, with dynamic shapes, match eager")


def spec_of(mesh, rows=8, columns=4, placement=None):
    meta = TensorMeta(torch.Size([rows, columns]), (columns, 1), torch.float32)
    return DTensorSpec(mesh, (placement or Shard(0),), meta)


def symbolic_sizes(*hints):
    shapes = ShapeEnv()
    symbols = [shapes.create_symbol(hint, ConstantSource(f"size{hint}"), DimDynamic.DYNAMIC) for hint in hints]
    return [shapes.create_symintnode(symbol, hint=hint) for symbol, hint in zip(symbols, hints, strict=True)]


@pytest.mark.ranks(tp=2)
class TestSymIntSpec:
    def test_symbolic_spec_is_built_copied_and_compared_without_a_hash(self, mesh):
        rows, columns = symbolic_sizes(8, 4)
        spec = spec_of(mesh, rows, columns)
        copies = [copy.copy(spec), spec.shallow_copy_with_tensor_meta(spec.tensor_meta)]
        assert all(spec == other for other in copies)
        assert spec != spec_of(mesh, rows, columns, Replicate())
        assert [other._hash for other in (spec, *copies)] == [None] * 3
        with pytest.raises(TypeError, match="unhashable type"):
            hash(spec)

    def test_symbolic_spec_needs_no_hash_while_tracing(self, mesh, device):
        traced = []

        def inspect(graph, inputs):
            values = [node.meta.get("example_value") for node in graph.graph.nodes]
            for spec in (value._spec for value in values if isinstance(value, DTensor)):
                assert copy.copy(spec) == spec
                traced.append((type(spec.shape[0]), type(spec.stride[0]), spec._hash))
            return graph

        @torch.compile(backend=inspect, dynamic=True, fullgraph=True)
        def double(local):
            return (DTensor.from_local(local, mesh, [Shard(0)]) * 2).to_local()

        assert double(torch.ones(6, 4, device=device)).sum() == 48
        assert traced == [(torch.SymInt, torch.SymInt, None)] * 2

    def test_hash_is_computed_on_first_use_and_cached(self, mesh):
        spec = spec_of(mesh)
        assert spec._hash is None
        assert hash(spec) == spec._hash
        spec._hash = 12345
        assert hash(spec) == 12345

    def test_hash_is_cleared_when_a_field_is_assigned(self, mesh):
        other = spec_of(DeviceMesh(mesh.device_type, [0, 1], mesh_dim_names=("other",)), 16, 2, Shard(1))
        spec = spec_of(mesh)
        for field in ("mesh", "tensor_meta", "placements", "shard_order"):
            hash(spec)
            setattr(spec, field, getattr(other, field))
            assert spec._hash is None, field
        assert hash(spec) == hash(other)

    def test_equal_specs_hash_equal(self, mesh):
        table = {spec_of(mesh): "found"}
        assert table[spec_of(mesh)] == "found"
        assert spec_of(mesh, rows=6) not in table
        assert spec_of(mesh, placement=Replicate()) not in table

    def test_from_local_takes_symbolic_shape_and_stride_without_a_hash(self, mesh, device):
        graphs = []

        def capture(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        @torch.compile(backend=capture, dynamic=True, fullgraph=True)
        def gather(local):
            rows, columns = local.shape
            shape, stride = torch.Size([2 * rows, columns]), (columns, 1)
            return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=stride).full_tensor()

        for rows, columns in ((6, 4), (9, 5)):
            whole = torch.arange(2.0 * rows * columns, device=device).view(-1, columns)
            assert torch.equal(gather(whole.chunk(2)[mesh.get_local_rank()].clone()), whole)
        (graph,) = graphs
        assert_expected_inline(
            tensors_in(graph),
            """\
input Tensor (a, b) stride (b, 1)
value DTensor (2*a, b) stride (b, 1)
value Tensor (2*a, b) stride (b, 1)
""",
        )


def tensors_in(graph):
    """The graph's tensors, with its symbols renamed in order of appearance."""
    lines = [
        f"{'input' if node.op == 'placeholder' else 'value'} {'DTensor' if isinstance(value, DTensor) else 'Tensor'}"
        f" {tuple(value.shape)} stride {value.stride()}\n"
        for node in graph.graph.nodes
        if isinstance(value := node.meta.get("example_value"), torch.Tensor)
    ]
    letters = {}
    return re.sub(r"s\d+", lambda symbol: letters.setdefault(symbol[0], "abcd"[len(letters)]), "".join(lines))
