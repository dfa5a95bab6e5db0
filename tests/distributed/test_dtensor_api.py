"""How a DTensor is made, and the special cases of its dispatch. The compiler traces through all of this."""

import pytest
import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.experimental import implicit_replication

from against_one_process import seeded
from compiled import assert_agrees, compiled, values
from known import known_bug
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(tp=2)


def test_factories(mesh, rank):
    factories = {1: dtensor.ones, 0: dtensor.zeros, 7: lambda size, **options: dtensor.full(size, 7.0, **options)}
    for value, factory in {**factories, None: dtensor.empty}.items():
        x = factory((5, 3), device_mesh=mesh, placements=[Shard(0)], dtype=torch.float64, requires_grad=True)
        assert (x.shape, x.stride(), x.to_local().shape) == ((5, 3), (3, 1), (3 - rank, 3))
        assert (x.dtype, x.requires_grad, x.placements) == (torch.float64, True, (Shard(0),))
        assert value is None or x.full_tensor().unique().tolist() == [value]
        with mesh:
            default = factory((5, 3))
        assert (default.placements, default.requires_grad) == ((Replicate(),), False)


def test_defaults_and_negative_dimensions(mesh):
    x = values(mesh)
    with mesh:
        assert distribute_tensor(x).placements == DTensor.from_local(x).placements == (Replicate(),)
    moved = distribute_tensor(x, mesh).redistribute(placements=[Shard(-1)])
    for made in (
        distribute_tensor(x, mesh, [Shard(-1)]),
        DTensor.from_local(moved.to_local(), mesh, [Shard(-1)]),
        moved,
    ):
        assert made.placements == (Shard(1),)
        assert torch.equal(made.full_tensor(), x)
    assert distribute_tensor(moved, mesh, [Shard(1)]) is moved
    assert "placements=(Shard(dim=1),)" in repr(moved)


def test_which_ranks_values_become_the_replica(mesh, rank):
    def own():
        return values(mesh, seed=rank)

    assert torch.equal(DTensor.from_local(own(), mesh, [Replicate()]).to_local(), own())
    assert torch.equal(DTensor.from_local(own(), mesh, [Replicate()], run_check=True).to_local(), values(mesh))
    assert torch.equal(distribute_tensor(own(), mesh, [Replicate()], src_data_rank=1).to_local(), values(mesh, seed=1))
    torch.testing.assert_close(distribute_tensor(own(), mesh, [Partial()]).full_tensor(), values(mesh))


def test_what_cannot_become_a_dtensor_is_refused(mesh, rank):
    x = values(mesh)
    placed = distribute_tensor(x, mesh, [Shard(0)])
    other_mesh = DeviceMesh(mesh.device_type, [0, 1], mesh_dim_names=("other",))
    refusals = {
        "both shape and stride": lambda: DTensor.from_local(x, mesh, [Shard(0)], shape=x.shape),
        "Inconsistent tensor metadata": lambda: DTensor.from_local(x[rank:], mesh, [Shard(0)], run_check=True),
        "leaf tensors": lambda: distribute_tensor(x.clone().requires_grad_() * 2, mesh),
        "same length": lambda: distribute_tensor(x, mesh, [Shard(0), Shard(1)]),
        "different placements": lambda: distribute_tensor(placed, mesh, [Shard(1)]),
        "different device mesh": lambda: distribute_tensor(placed, other_mesh, [Shard(0)]),
        "placements is needed": lambda: placed.redistribute(mesh),
        "mixed torch.Tensor and DTensor": lambda: placed + x,
        "Sharding propagation failed": lambda: placed @ placed,
        "as_strided not supported": lambda: placed.as_strided((2, 2), (1, 2)),
    }
    for words, attempt in refusals.items():
        with pytest.raises((RuntimeError, ValueError), match=words):
            attempt()


def test_to_local_shares_the_shards_memory(mesh):
    x = distribute_tensor(values(mesh).requires_grad_(), mesh, [Shard(0)])
    assert x.to_local().requires_grad
    with torch.no_grad():
        x.to_local().zero_()
    assert not x.full_tensor().any()


def test_no_gradient_passes_through_to_local_and_from_local(mesh):
    class GivesNoGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: None)

    local = values(mesh).requires_grad_()
    GivesNoGradient.apply(DTensor.from_local(local, mesh, [Shard(0)]).to_local()).sum().backward()
    assert local.grad is None or not local.grad.any()


def test_a_subclass_of_dtensor_computes_as_one(mesh):
    class Tagged(DTensor):
        pass

    x = place(values(mesh), mesh, [Shard(0)])
    tagged = Tagged(x.to_local(), x._spec, requires_grad=False)
    assert torch.equal(torch.add(tagged, tagged, alpha=2).full_tensor(), torch.add(values(mesh), values(mesh), alpha=2))


def test_a_composite_operator_in_inference_mode(mesh):
    """Autograd does not take it apart there, so DTensor must."""
    with torch.inference_mode():
        x = place(values(mesh), mesh, [Shard(0)])
        product = torch.einsum("ab,cb->ac", x, x)
        torch.testing.assert_close(product.full_tensor(), values(mesh) @ values(mesh).t())
        assert torch.equal(torch.hstack([x, x]).full_tensor(), values(mesh).repeat(1, 2))


@pytest.mark.parametrize("mode", ["no_grad", pytest.param("inference_mode", marks=known_bug("item-in-inference-mode"))])
def test_item(mesh, mode):
    with getattr(torch, mode)():
        assert place(torch.tensor(3.0), mesh, [Replicate()]).item() == 3


class ScaleAndShift(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(width))
        self.shift = nn.Buffer(torch.randn(width))

    def forward(self, x):
        return x * self.scale + self.shift


def test_distribute_module(mesh, device, rank):
    def build():
        return nn.Sequential(nn.Linear(6, 4), ScaleAndShift(4))

    def shard_the_linear(name, module, mesh):
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))

    def from_local(module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Replicate()])

    x = values(mesh)
    for partition in (None, shard_the_linear):
        model = seeded(build, device, seed=rank)
        distribute_module(model, mesh, partition, from_local, lambda module, output, mesh: output.full_tensor())
        assert all(isinstance(each, DTensor) for each in (*model.parameters(), *model.buffers()))
        assert model[0].weight.placements == (Shard(0) if partition else Replicate(),)
        torch.testing.assert_close(model(x), seeded(build, device)(x))
    with pytest.warns(FutureWarning, match="two arguments"):
        model = distribute_module(
            seeded(build, device),
            mesh,
            input_fn=lambda inputs, mesh: from_local(None, inputs, mesh),
            output_fn=lambda output, mesh: output.full_tensor(),
        )
    torch.testing.assert_close(model(x), seeded(build, device)(x))
    with mesh:
        assert distribute_module(build().to(device))[0].weight.device_mesh == mesh
    with pytest.raises(ValueError, match="input_fn should take"):
        distribute_module(build().to(device), mesh, input_fn=lambda inputs: inputs)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 has no rule for native_batch_norm")
def test_a_distributed_batch_norm_in_eval_mode(mesh, device, rank):
    def build():
        return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4).eval())

    model = distribute_module(seeded(build, device, seed=rank), mesh)
    output = model(place(values(mesh), mesh, [Replicate()]))
    torch.testing.assert_close(output.full_tensor(), seeded(build, device)(values(mesh)))


def test_plain_tensors_that_count_as_replicas(mesh, device):
    half, row = torch.tensor(0.5, device=device), values(mesh, (6,), seed=2)
    assert_agrees(compiled(lambda x: x * half), lambda x: x * half, mesh, Shard(0))
    with implicit_replication():
        assert_agrees(lambda x: x * row, lambda x: x * row, mesh, Shard(1))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        place(values(mesh), mesh, [Shard(1)]) * row


def test_a_plain_tensor_with_one_element_counts_as_a_replica_with_a_warning(mesh, device):
    x, two = place(values(mesh), mesh, [Shard(0)]), torch.tensor([2.0], device=device)
    with pytest.warns(UserWarning, match="non-scalar tensor with numel=1"):
        assert torch.equal((x * two).full_tensor(), values(mesh) * 2)
    # Eager takes a path in C++. This is the one that the compiler takes.
    with pytest.warns(UserWarning, match="non-scalar tensor with numel=1"):
        DTensor._op_dispatcher.unwrap_to_op_info(torch.ops.aten.mul.Tensor, (x, two), {})


@pytest.mark.skipif(torch.__version__ < "2.13", reason="DebugMode shows an output's placements from torch 2.13")
def test_debug_mode_shows_the_placements_of_what_is_changed_in_place(mesh):
    from torch.utils._debug_mode import DebugMode

    x = place(values(mesh), mesh, [Shard(0)])
    with DebugMode(record_output=True) as mode:
        x.mul_(2)
    assert "output: S(0)" in mode.debug_string()


def test_questions_that_every_rank_answers_alike(mesh, rank):
    x = place(values(mesh, (5, 6)), mesh, [Shard(0)])
    differs_on_one_rank = x.clone()
    differs_on_one_rank.to_local().add_(rank)
    assert torch.equal(x, x.clone())
    assert not torch.equal(x, differs_on_one_rank)
    assert x.is_same_size(x.redistribute(mesh, [Shard(1)]))
    assert not x.is_same_size(x.t())


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 has no rule for is_pinned")
def test_a_dtensor_is_not_pinned(mesh):
    assert not place(values(mesh), mesh, [Shard(0)]).is_pinned()


def test_operators_that_write_into_a_dtensor(mesh):
    whole = values(mesh)
    x, out = place(whole, mesh, [Shard(0)]), place(whole * 0, mesh, [Shard(0)])
    assert torch.add(x, x, out=out) is out
    assert torch.equal(out.full_tensor(), whole * 2)
    assert out.mul_(x) is out
    assert torch.equal(out.as_strided(out.shape, out.stride()).full_tensor(), whole * 2 * whole)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=known_bug("compiled-random-operator"))])
def test_a_random_operator_fills_each_shard(mesh, compiles):
    x = place(values(mesh, (50, 6)), mesh, [Shard(0)])
    torch.manual_seed(0)
    drawn = (compiled(torch.rand_like) if compiles else torch.rand_like)(x)
    assert (drawn.placements, drawn.to_local().shape) == ((Shard(0),), (25, 6))
    assert 0.4 < drawn.full_tensor().mean() < 0.6
    assert x.uniform_(2, 3).full_tensor().min() >= 2


def test_a_gradient_scaler_sees_an_infinity_on_another_rank(mesh, device, rank):
    for placement, infinite in ((Shard(0), False), (Shard(0), True), (Replicate(), False)):
        gradient = place(torch.ones(4, device=device), mesh, [placement])
        if infinite and rank == 1:
            gradient.to_local()[0] = torch.inf
        found, half = torch.zeros(1, device=device), torch.tensor([0.5], device=device)
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, half)
        assert (found.item(), gradient.to_local()[-1].item()) == (infinite, 0.5)


def test_operators_on_a_rank_outside_the_mesh(mesh, device, rank):
    # On GPUs, the first random operator broadcasts the generator's state, and so needs every rank of the world.
    torch.rand_like(place(values(mesh), mesh, [Shard(0)]))
    first_only = DeviceMesh(device.type, [0])
    x = DTensor.from_local(torch.ones(4, 2, device=device), first_only, [Shard(0)])
    results = [x * 2, x.sum(), x.softmax(0), *x.sort(0)]
    assert [each.shape for each in results] == [(4, 2), (), (4, 2), (4, 2), (4, 2)]
    assert [each.to_local().numel() for each in results] == ([8, 1, 8, 8, 8], [0, 1, 0, 0, 0])[rank]
    assert torch.rand_like(x).to_local().numel() == (8, 0)[rank]
    assert torch.equal(x, x)


@known_bug("max-outside-the-mesh")
def test_max_on_a_rank_outside_the_mesh(device, rank):
    x = DTensor.from_local(torch.ones(4, 2, device=device), DeviceMesh(device.type, [0]), [Shard(0)])
    assert [(each.shape, each.to_local().numel()) for each in x.max(1)] == [((4,), (4, 0)[rank])] * 2
