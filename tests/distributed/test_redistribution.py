"""Every redistribution with even, uneven and empty shards. Each rank's own tensor is checked, not only the whole."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._redistribute import (
    disable_redistribute_transform_optimization,
    use_min_cost_redistribution_plan,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from known import known_bug
from rankwise.operators.placing import place

SHAPES = {"even": (12, 24), "uneven": (7, 5), "empty": (1, 2)}
TARGETS = [Replicate(), Shard(0), Shard(1)]
LONE_STRIDED = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 has no strided shard on one axis")
MESHES = [
    pytest.param(1, id="1d", marks=pytest.mark.ranks(tp=3)),
    pytest.param(2, id="2d", marks=pytest.mark.ranks(dp=2, tp=2)),
]


def own_part(whole, mesh, placements):
    """By torch.chunk, which is how Shard is defined."""
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            parts, rank = whole.chunk(mesh.size(axis), placement.dim), mesh.get_local_rank(axis)
            whole = parts[rank] if rank < len(parts) else whole.narrow(placement.dim, 0, 0)
    return whole


def numbered(shape, device):
    return torch.arange(1.0, 1 + shape[0] * shape[1], device=device).view(shape)


def check(move, whole, mesh, source, target):
    start = place(whole.clone().requires_grad_(), mesh, list(source))
    moved = move(start, target)
    assert (moved.placements, moved.shape) == (target, whole.shape), source
    assert torch.equal(moved.to_local(), own_part(whole, mesh, target)), (source, target)
    moved.backward(place(whole.flip(0), mesh, list(target)))
    assert torch.equal(start.grad.full_tensor(), whole.flip(0)), ("gathered gradient", source, target)
    assert torch.equal(start.grad.to_local(), own_part(whole.flip(0), mesh, source)), (source, target)


def pairs(axes):
    sources = itertools.product([*TARGETS, Partial()], repeat=axes)
    return itertools.product(sources, itertools.product(TARGETS, repeat=axes))


@pytest.mark.parametrize("axes", MESHES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_pair_of_placements(mesh, device, axes, shape):
    for source, target in pairs(axes):
        check(lambda x, to: x.redistribute(mesh, to), numbered(SHAPES[shape], device), mesh, source, target)


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize(
    ("way", "shape"),
    [
        pytest.param("cheapest", "uneven", marks=pytest.mark.periodic),
        ("flattened", "even"),
        pytest.param("flattened", "uneven", marks=known_bug("flattened-mesh-uneven-gather")),
    ],
)
def test_every_pair_by_another_plan(mesh, device, way, shape):
    if way == "flattened":
        mesh._flatten()
    with use_min_cost_redistribution_plan(way == "cheapest"):
        for source, target in pairs(2):
            check(lambda x, to: x.redistribute(mesh, to), numbered(SHAPES[shape], device), mesh, source, target)


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("merges", [True, False])
def test_a_flattened_mesh_takes_one_collective_for_two_axes(mesh, device, rank, merges):
    mesh._flatten()
    whole, both = numbered((8, 3), device), [Replicate()] * 2
    moves = [
        (whole.chunk(4)[rank], [Shard(0)] * 2, both, 1),
        (whole * rank, [Partial()] * 2, both, 6),
        (whole * rank, [Partial()] * 2, [Shard(0)] * 2, 6),
        (whole * rank, [Partial("avg"), Partial()], both, 3),
        (whole * rank, [Partial("avg")] * 2, [Shard(0)] * 2, 1.5),
    ]
    for local, source, target, factor in moves:
        with disable_redistribute_transform_optimization(not merges), CommDebugMode() as counted:
            moved = DTensor.from_local(local, mesh, source).redistribute(mesh, target).to_local()
        assert torch.equal(moved, own_part(whole * factor, mesh, target)), source
        assert counted.get_total_counts() == (1 if merges else 2), source


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("rows", [1, 5, 6, 7])
def test_a_flattened_mesh_reduces_to_uneven_shards_one_axis_at_a_time(mesh, device, rank, rows):
    mesh._flatten()
    whole, target = numbered((rows, 3), device), [Shard(0)] * 2
    moved = DTensor.from_local(whole * rank, mesh, [Partial()] * 2).redistribute(mesh, target)
    assert torch.equal(moved.to_local(), own_part(whole * 6, mesh, target))


@pytest.mark.ranks(world=4)
@pytest.mark.parametrize("axis", [0, pytest.param("world", marks=known_bug("unflatten-by-name"))])
def test_an_unflattened_mesh_reduces_along_its_own_axes(mesh, device, rank, axis):
    grid = mesh._unflatten(axis, (2, 2), ("dp", "tp"))
    own = torch.tensor([rank], device=device)
    sums = [DTensor.from_local(own, grid[name], [Partial()]).full_tensor().item() for name in ("dp", "tp")]
    assert sums == [[2, 4, 2, 4][rank], [1, 1, 5, 5][rank]]


@pytest.mark.skipif(not hasattr(Shard, "_custom_chunk"), reason="this torch cannot shard an unbacked size")
@pytest.mark.ranks(tp=3)
def test_a_size_that_the_compiler_may_not_look_at_is_cut_as_in_eager(mesh, device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def cut(x):
        return DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()

    for rows in (6, 7, 2):
        whole = numbered((rows, 5), device)
        torch._dynamo.decorators.mark_unbacked(whole, 0)
        assert torch.equal(cut(whole), own_part(whole, mesh, [Shard(0)])), rows


@pytest.mark.ranks(tp=3)
@pytest.mark.parametrize("shape", ["even", pytest.param("uneven", marks=known_bug("uneven-gather-leaves-gaps"))])
def test_what_was_gathered_can_be_viewed(mesh, device, shape):
    whole = numbered(SHAPES[shape], device)
    for source in (*TARGETS, Partial()):
        gathered = place(whole, mesh, [source]).redistribute(mesh, [Replicate()])
        assert gathered.to_local().is_contiguous(), "gaps in what was gathered"
        assert torch.equal(gathered.view(-1).to_local(), whole.flatten()), source


@known_bug("second-derivative-cut")
@pytest.mark.ranks(tp=3)
def test_a_second_derivative_through_a_redistribution(mesh, device):
    whole = numbered((7, 5), device)
    for source, target in itertools.permutations(TARGETS, 2):
        start = distribute_tensor(whole, mesh, [source]).requires_grad_()
        (slope,) = torch.autograd.grad(start.redistribute(mesh, [target]).pow(3).sum(), start, create_graph=True)
        (curve,) = torch.autograd.grad((slope + start).sum(), start)
        assert torch.equal(curve.full_tensor(), 6 * whole + 1), ("second derivative", source, target)


@known_bug("second-derivative-cut")
@pytest.mark.ranks(tp=3)
def test_a_second_derivative_through_a_local_tensor(mesh, device):
    whole = numbered((7, 5), device)
    for placement in TARGETS:
        start = distribute_tensor(whole, mesh, [placement]).requires_grad_()
        (slope,) = torch.autograd.grad(start.to_local().pow(3).sum(), start, create_graph=True)
        (curve,) = torch.autograd.grad((slope + start).to_local().sum(), start)
        assert torch.equal(curve.full_tensor(), 6 * whole + 1), ("second derivative", placement)


@pytest.mark.ranks(tp=3)
@pytest.mark.periodic
@pytest.mark.parametrize("shape", ["uneven", "empty"])
def test_every_pair_compiled(mesh, device, shape):
    for source, target in pairs(1):
        torch.compiler.reset()
        move = torch.compile(lambda x, to: x.redistribute(mesh, to) * 1, backend="aot_eager", fullgraph=True)
        check(move, numbered(SHAPES[shape], device), mesh, source, target)


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("shape", SHAPES)
def test_distribute_tensor_sends_the_first_ranks_values(mesh, device, rank, shape):
    whole = numbered(SHAPES[shape], device)
    for placements in itertools.product(TARGETS, repeat=2):
        placed = distribute_tensor(whole + rank, mesh, placements)
        assert torch.equal(placed.to_local(), own_part(whole, mesh, placements)), placements


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("shape", [(12, 24), (7, 5)], ids=["even", "uneven"])
def test_strided_shards_cut_by_the_later_axis_first(mesh, device, shape):
    """It is how FSDP2 lays out a weight that TP has sharded."""
    whole, strided = numbered(shape, device), (_StridedShard(0, split_factor=2), Shard(0))
    own = whole.chunk(2)[mesh["tp"].get_local_rank()].chunk(2)[mesh["dp"].get_local_rank()]
    assert torch.equal(distribute_tensor(whole, mesh, strided, src_data_rank=None).to_local(), own)
    placed = DTensor.from_local(own, mesh, strided, shape=whole.shape, stride=whole.stride())
    for target in itertools.product(TARGETS, repeat=2):
        assert torch.equal(placed.redistribute(mesh, target).to_local(), own_part(whole, mesh, target)), target


@LONE_STRIDED
@pytest.mark.ranks(tp=3)
@pytest.mark.parametrize("size", [12, 13, 4], ids=SHAPES)
def test_a_strided_shard_on_one_axis_holds_a_part_of_each_half(mesh, device, rank, size):
    """It is what flattening gives, where the later dimension is the sharded one."""
    whole, strided = numbered((2, size), device), [_StridedShard(1, split_factor=2)]
    own = torch.cat([own_part(half, mesh, [Shard(1)]) for half in whole.chunk(2, 1)], 1)
    # torch scatters only even strided shards. Of the others, each rank cuts its own.
    placed = distribute_tensor(whole, mesh, strided, src_data_rank=0 if size == 12 else None)
    assert torch.equal(placed.to_local(), own)
    assert strided[0].local_shard_size_and_offset(size, 3, rank)[0] == own.shape[1]
    for target in TARGETS:
        assert torch.equal(placed.redistribute(mesh, [target]).to_local(), own_part(whole, mesh, [target])), target


@LONE_STRIDED
@pytest.mark.ranks(tp=2)
def test_any_placement_becomes_a_strided_shard(mesh, device):
    whole = numbered((3, 12), device)
    own = torch.cat([own_part(half, mesh, [Shard(1)]) for half in whole.chunk(2, 1)], 1)
    starts = [place(whole, mesh, [source]) for source in (*TARGETS, Partial())]
    for start in (*starts, distribute_tensor(whole, mesh, [_StridedShard(1, split_factor=3)])):
        assert torch.equal(start.redistribute(mesh, [_StridedShard(1, split_factor=2)]).to_local(), own), (
            start.placements
        )


@LONE_STRIDED
@pytest.mark.ranks(tp=2)
def test_flattening_around_a_shard_and_back(mesh, device):
    whole = numbered((12, 5), device).view(3, 4, 5)
    start = distribute_tensor(whole, mesh, [Shard(1)]).requires_grad_()
    flat = start.reshape(12, 5)
    assert torch.equal(flat.reshape(3, 4, 5).full_tensor(), whole)
    flat.full_tensor().backward(whole.view(12, 5))
    assert torch.equal(start.grad.full_tensor(), whole)


@pytest.mark.ranks(tp=2)
def test_a_vocabulary_sharded_lookup_reduces_to_any_placement(mesh, device):
    table, ids = numbered((7, 4), device), torch.tensor([6, 0, 3, 4, 3], device=device)
    for target in TARGETS:
        found = torch.embedding(distribute_tensor(table, mesh, [Shard(0)]), distribute_tensor(ids, mesh))
        assert torch.equal(found.redistribute(mesh, [target]).to_local(), own_part(table[ids], mesh, [target]))


@pytest.mark.ranks(tp=3)
def test_a_rank_outside_the_mesh_holds_nothing(mesh, device, rank):
    pair, whole = DeviceMesh(device.type, [0, 2]), numbered((7, 5), device)
    for source, target in itertools.product(TARGETS, repeat=2):
        moved = distribute_tensor(whole, pair, [source]).redistribute(pair, [target]).to_local()
        assert torch.equal(moved, whole.new_empty(0) if rank == 1 else own_part(whole, pair, [target]))


@pytest.mark.ranks(tp=3)
@pytest.mark.parametrize(("operation", "expected"), [("sum", 6), ("avg", 2), ("max", 3), ("min", 1), ("product", 6)])
def test_each_kind_of_partial(mesh, device, rank, operation, expected):
    term = DTensor.from_local(torch.full((5, 2), rank + 1.0, device=device), mesh, [Partial(operation)])
    for target in TARGETS:
        whole = torch.full((5, 2), float(expected), device=device)
        assert torch.equal(term.redistribute(mesh, [target]).to_local(), own_part(whole, mesh, [target]))


@pytest.mark.ranks(tp=2)
@pytest.mark.parametrize("operation", ["sum", "avg", "max"])
def test_a_replica_is_split_into_terms_that_reduce_to_it(mesh, device, operation):
    whole, partial = numbered((7, 5), device), Partial(operation)
    terms = DTensor.from_local(partial._partition_value(whole, mesh, 0), mesh, [partial])
    assert torch.equal(terms.full_tensor(), whole)
    assert torch.equal((terms + distribute_tensor(whole, mesh)).full_tensor(), 2 * whole)


@pytest.mark.ranks(tp=2)
def test_a_redistribution_in_another_dtype(mesh, device):
    whole = numbered((7, 5), device) / 3
    start = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    moved = start.redistribute(mesh, [Replicate()], forward_dtype=torch.bfloat16, backward_dtype=torch.float32)
    assert torch.equal(moved.to_local(), whole.bfloat16())
    moved.backward(moved.detach())
    assert torch.equal(start.grad.full_tensor(), whole.bfloat16().float())


@pytest.mark.ranks(tp=2)
def test_a_gradient_that_is_reduced_in_another_dtype_returns_in_its_own(mesh, device):
    whole = numbered((7, 5), device) / 3
    start = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    moved = start.redistribute(mesh, [Replicate()], backward_dtype=torch.bfloat16)
    moved.backward(moved.detach())
    torch.testing.assert_close(start.grad.full_tensor(), whole.bfloat16().float(), rtol=0, atol=0)


CALLS = {
    "sum": [lambda x, d=d, k=k: x.sum(d, keepdim=k) for d in (0, 1) for k in (False, True)],
    "softmax": [lambda x, d=d: x.softmax(d) for d in (0, 1, 2)],
    "transpose": [lambda x, d=d: x.transpose(0, d) for d in (1, 2)],
    "cat": [lambda x, d=d: torch.cat([x, x], d) for d in (0, 1)],
    "view": [lambda x, s=s: x.view(s) for s in ((4, 16), (16, 4))],
    "slice": [lambda x, n=n: x[:, :n] for n in (1, 3)],
    "split": [lambda x, d=d: x.split(2, d)[1] for d in (0, 1)],
    "cumsum": [lambda x, d=d: x.cumsum(d) for d in (1, 0)],
    "dtype": [lambda x, t=t: x.to(t) for t in (torch.float64, torch.bfloat16)],
    "input dtype": [lambda x, t=t: x.to(t) * 2 for t in (torch.float64, torch.bfloat16)],
}


@pytest.mark.ranks(tp=2)
def test_a_cached_sharding_decision_is_not_taken_for_other_arguments(mesh, device):
    whole = numbered((16, 4), device).view(4, 4, 4).sin()
    for (name, calls), placement in itertools.product(CALLS.items(), [Shard(0), Replicate()]):
        for call in calls:
            result = call(distribute_tensor(whole, mesh, [placement]))
            assert (result.shape, result.dtype) == (call(whole).shape, call(whole).dtype), name
            torch.testing.assert_close(result.full_tensor(), call(whole), msg=name)
