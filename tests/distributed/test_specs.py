"""DTensor's spec: the order in which axes cut a dimension, and what it says about itself."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, placement_types
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._redistribute import (
    DTensorRedistributePlanner,
    _gen_transform_infos,
    redistribute_local_tensor,
)
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.symbolic_shapes import ShapeEnv

pytestmark = pytest.mark.ranks(dp=2, tp=2)
META = TensorMeta(torch.Size([8, 12]), (12, 1), torch.float32)
# For each dimension of the tensor, the axes that cut it, first to last.
ORDERS = [{}, {0: (0,)}, {1: (1,)}, {0: (1,), 1: (0,)}, {0: (0, 1)}, {0: (1, 0)}, {1: (1, 0)}]


def spec_of(mesh, order):
    cuts = {axis: Shard(dim) for dim, axes in order.items() for axis in axes}
    entries = tuple(ShardOrderEntry(*each) for each in order.items())
    return DTensorSpec(mesh, tuple(cuts.get(axis, Replicate()) for axis in range(2)), META, entries)


def own_part(whole, mesh, order):
    for dim, axes in order.items():
        for axis in axes:
            whole = whole.chunk(2, dim)[mesh.get_local_rank(axis)]
    return whole


def test_redistribution_between_any_two_orders(mesh, device):
    whole = torch.arange(96.0, device=device).view(8, 12)
    for source, target in itertools.product(ORDERS, repeat=2):
        moved = redistribute_local_tensor(own_part(whole, mesh, source), spec_of(mesh, source), spec_of(mesh, target))
        assert torch.equal(moved, own_part(whole, mesh, target)), (source, target)


def test_an_order_is_written_as_strided_shards_and_read_back(mesh):
    written = {}
    for order in ORDERS:
        spec = spec_of(mesh, order)
        written[str(order)] = spec._convert_shard_order_to_StridedShard(spec.shard_order, spec.placements, mesh)
        assert spec._maybe_convert_StridedShard_to_shard_order(written[str(order)], mesh) == spec.shard_order
        assert spec.is_default_device_order(spec.shard_order) == ((1, 0) not in order.values())
    assert written["{0: (1, 0)}"] == (_StridedShard(0, split_factor=2), Shard(0))
    assert written["{0: (0, 1)}"] == (Shard(0), Shard(0))
    assert spec._maybe_convert_StridedShard_to_shard_order((_StridedShard(0, split_factor=3), Shard(0)), mesh) is None


def test_specs_that_differ_in_any_field_are_unequal(mesh):
    metas = [META._replace(dtype=torch.int8), META._replace(stride=(1, 8)), META._replace(shape=(4, 12)), None]
    specs = [spec_of(mesh, order) for order in ORDERS] + [DTensorSpec(mesh, (Replicate(),) * 2, meta) for meta in metas]
    specs += [DTensorSpec(mesh, (Partial(kind), Replicate()), META) for kind in ("sum", "max")]
    assert not [pair for pair in itertools.combinations(specs, 2) if pair[0] == pair[1]]
    assert len(set(map(hash, specs))) == len(specs)
    assert DTensorSpec(mesh, [Replicate()] * 2) == DTensorSpec(mesh, (Replicate(),) * 2)


def test_the_map_from_dimensions_to_axes(mesh):
    spec = DTensorSpec.from_dim_map(mesh, [-1, 0], [1], META)
    assert (spec.placements, spec.dim_map, spec.sums) == ((Shard(1), Partial()), [-1, 0], [1])
    assert (spec.num_shards, spec.num_shards_map, spec.is_sharded(), spec.is_replicated()) == (2, [1, 2], True, False)
    assert (spec_of(mesh, {0: (0, 1)}).num_shards_map, spec_of(mesh, {}).is_sharded()) == ([4, 1], False)
    with pytest.raises(ValueError, match="already sharded"):
        _ = spec_of(mesh, {0: (0, 1)}).dim_map
    for dim_map, sums, words in (([0, 0], [], "two dimension"), ([0, -1], [0], "both shard and partial")):
        with pytest.raises(RuntimeError, match=words):
            DTensorSpec.from_dim_map(mesh, dim_map, sums)


def test_a_spec_without_a_tensor_has_no_sizes(mesh):
    for name in ("shape", "stride", "ndim"):
        with pytest.raises(ValueError, match="tensor_meta is not set"):
            getattr(DTensorSpec(mesh, (Replicate(),) * 2), name)
    assert "unknown shape" in str(DTensorSpec(mesh, (Replicate(),) * 2))


def test_specs_and_plans_are_written_as_debug_mode_shows_them(mesh):
    assert str(spec_of(mesh, {0: (1, 0)})) == "Spec(f32[8, 12](S(0)[1]S(0)[0]))"
    assert str(DTensorSpec(mesh, (Partial(), Shard(1)), META)) == "Spec(f32[8, 12](P(sum)S(1)))"
    source = spec_of(mesh, {0: (0, 1)})
    for target, text in (({}, "S(0)[0]S(0)[1]->S(0)R->RR"), ({0: (0,), 1: (1,)}, "S(0)[0]S(0)[1]->S(0)S(1)")):
        steps = _gen_transform_infos(source, spec_of(mesh, target))
        assert DTensorRedistributePlanner.stringify_transform_infos(mesh, steps, source.placements) == text


@pytest.mark.skipif(not hasattr(Shard, "__fx_repr__"), reason="this torch writes no placement into a graph")
def test_a_placement_is_written_into_a_graph_as_code_that_rebuilds_it(mesh):
    for placement in (Shard(1), Replicate(), Partial("max"), _StridedShard(1, split_factor=3)):
        assert eval(placement.__fx_repr__()[0], {"torch": torch}) == placement


# The version keeps a later rename from skipping this unseen.
@pytest.mark.skipif(
    torch.__version__ < "2.13" and not hasattr(placement_types, "_hint_proves_even_shard"),
    reason="this torch takes no hint for such a size",
)
@pytest.mark.parametrize(
    ("use", "assumed"),
    [
        (lambda size: _StridedShard(0, split_factor=size), "Eq(u0, 4)"),
        (lambda size: placement_types._hint_proves_even_shard(size, 2), "Eq(Mod(u0, 2), 0)"),
    ],
    ids=["split factor", "even shards"],
)
def test_what_a_hint_says_of_a_size_from_data_is_asserted_at_run_time(mesh, use, assumed):
    shapes = ShapeEnv()
    size = shapes.create_unbacked_symint()
    shapes.constrain_symbol_range(size.node.expr, 1, 100)
    shapes.var_to_hint_override[size.node.expr] = 4
    use(size)
    assert [str(each.expr) for each in shapes.deferred_runtime_asserts[size.node.expr]] == [assumed]
