"""When a graph for DTensors is reused, in memory and from the graph caches, and when it must not be."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

from against_one_process import graphs_compiled, whole
from compiled import assert_agrees, compiled, values
from known import known_bug
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(tp=2)


def test_other_values_and_equal_placements_reuse_the_graph(mesh):
    function = compiled(torch.sin)
    for seed in range(3):
        x = values(mesh, seed=seed)
        torch.testing.assert_close(function(place(x, mesh, [Shard(0)])).full_tensor(), x.sin())
    assert graphs_compiled() == 1


def test_each_placement_gets_a_graph_of_its_own(mesh):
    """All these shards have one shape, so only the spec tells them apart."""
    function = compiled(lambda x: x.sin(), dynamic=False)
    local = values(mesh, seed=dist.get_rank())
    placements = [Partial(), Partial("max"), Shard(0), Shard(1)]
    inputs = [DTensor.from_local(values(mesh), mesh, [Replicate()])]
    inputs += [DTensor.from_local(local, mesh, [placement]) for placement in placements]
    for x in inputs * 2:
        torch.testing.assert_close(function(x).full_tensor(), x.full_tensor().sin())
    assert graphs_compiled() == len(inputs)


CHANGES = {
    "dtype": lambda x: x.double(),
    "requires_grad": lambda x: x.detach().requires_grad_(),
    "stride": lambda x: x.t().contiguous().t(),
    "plain_tensor": lambda x: x.to_local(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_gets_a_new_graph(mesh, change):
    function = compiled(lambda x: x * 2)
    first = place(values(mesh), mesh, [Replicate()])
    for x in (first, CHANGES[change](first), first):
        result, expected = function(x), x * 2
        assert type(result) is type(expected)
        assert result.requires_grad == expected.requires_grad
        torch.testing.assert_close(whole(result), whole(expected), check_stride=True)
    assert graphs_compiled() == 2


def test_a_placement_that_is_an_argument_is_guarded(mesh):
    function = compiled(lambda x, target: x.redistribute(mesh, [target]) * 2)
    x = values(mesh)
    for target in (Shard(0), Shard(1), Replicate(), Shard(1)):
        result = function(place(x, mesh, [Replicate()]), target)
        assert result.placements == (target,)
        torch.testing.assert_close(result.full_tensor(), x * 2)
    assert graphs_compiled() == 3


def test_a_branch_on_the_placement_and_the_mesh(mesh):
    def scale(x):
        return x * x.device_mesh.size() if x.placements[0].is_shard(0) else x * 3

    function = compiled(scale)
    assert_agrees(function, lambda x: x * 2, mesh, Shard(0))
    assert_agrees(function, lambda x: x * 3, mesh, Replicate())


def test_a_second_size_makes_the_graph_dynamic(mesh):
    function = compiled(lambda x: x / x.shape[0])
    for rows in (4, 8, 20):
        assert_agrees(function, lambda x: x / x.shape[0], mesh, Shard(0), size=(rows, 6))
    assert graphs_compiled() == 2


def test_a_marked_size_needs_one_graph(mesh):
    function = compiled(lambda x: x / x.shape[0])
    for rows in (8, 20):
        x = place(values(mesh, (rows, 6)), mesh, [Shard(0)])
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(function(x).full_tensor(), x.full_tensor() / rows)
    assert graphs_compiled() == 1


@pytest.mark.ranks(dp=2, tp=2)
def test_another_axis_of_the_same_size_gets_a_new_graph(mesh, device, rank):
    function = compiled(lambda x: x.full_tensor())
    local = torch.tensor([float(rank)], device=device)
    for axis in ("dp", "tp", "dp"):
        assert function(DTensor.from_local(local, mesh[axis], [Shard(0)])).tolist() == mesh[axis].mesh.tolist()
    assert graphs_compiled() == 2


@pytest.mark.ranks(dp=2, tp=2)
def test_a_process_group_as_an_input(mesh, device, rank):
    def mean(x, group):
        x = x.clone()
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            return x
        dist.all_reduce(x, group=group)
        return x / dist.get_world_size(group) + dist.get_rank(group=group) * 100

    function = compiled(mean)
    x = torch.tensor(float(rank), device=device)
    for group in (mesh["dp"].get_group(), mesh["tp"].get_group(), dist.group.WORLD, mesh["dp"].get_group()):
        members = dist.get_process_group_ranks(group)
        assert function(x, group) == sum(members) / len(members) + members.index(rank) * 100
    assert graphs_compiled() == 3


@known_bug("group-member-as-key")
def test_the_default_group_inside_a_graph(device):
    def total(x):
        groups = {dist.GroupMember: dist.GroupMember.WORLD}
        dist.all_reduce(x, group=groups[dist.GroupMember])
        return x

    assert compiled(total)(torch.ones(1, device=device)) == 2


def test_a_mesh_as_an_input(mesh, device, rank):
    function = compiled(lambda local, mesh: DTensor.from_local(local, mesh, [Shard(0)]) * 2)
    renamed = DeviceMesh(mesh.device_type, [0, 1], mesh_dim_names=("other",))
    for given in (mesh, renamed):
        result = function(torch.tensor([float(rank)], device=device), given)
        assert result.device_mesh.mesh_dim_names == given.mesh_dim_names
        assert result.full_tensor().tolist() == [0, 2]


def test_the_graph_caches_key_on_the_placements(mesh):
    """Only Inductor uses them. A product and a collective need no kernel to be built."""

    def hits_after(placement):
        torch.compiler.reset()
        x = values(mesh, (4, 4))
        function = compiled(lambda x, y: (x @ y).full_tensor(), backend="inductor")
        result = function(place(x, mesh, [placement]), place(x, mesh, [Replicate()]))
        torch.testing.assert_close(result, x @ x)
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    assert hits_after(Replicate()) == (0, 0)
    assert hits_after(Partial()) == (0, 0)
    assert hits_after(Partial()) == (1, 1)


@pytest.mark.skipif(not hasattr(DTensor, "_stable_hash_for_caching"), reason="this torch has no such key")
def test_the_key_of_a_dtensor_holds_its_spec_and_not_its_values(mesh):
    def key(placement, size=(4, 6), seed=0, change=lambda x: x):
        return change(place(values(mesh, size, seed), mesh, [placement]))._stable_hash_for_caching()

    others = [key(Partial()), key(Shard(0)), key(Replicate(), size=(4, 8))]
    others += [key(Replicate(), change=CHANGES[name]) for name in ("dtype", "requires_grad", "stride")]
    assert key(Replicate()) == key(Replicate(), seed=1)
    assert len({key(Replicate()), *others}) == 1 + len(others)
