"""FSDP2's options, each against the mean gradient of one process."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from rankwise.models import mlp

BACKENDS = pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.periodic)])


def models(mesh, prepare=lambda model: None, options=lambda model: {}, backend=None, hidden=7):
    """The hidden size leaves one of four ranks a shorter shard."""
    sharded, plain = (seeded(lambda: mlp.TwoMLPs(hidden), mesh.device_type) for _ in range(2))
    prepare(sharded), prepare(plain)
    chosen = options(sharded)
    for block in sharded.blocks:
        if backend:
            block.compile(backend=backend, dynamic=True)
        fully_shard(block, mesh=mesh, **chosen)
    return fully_shard(sharded, mesh=mesh, **chosen), plain


def backward(sharded, plain, mesh, batch=0, scale=1.0):
    def loss(model, rank):
        return scale * model(rows(6 + batch, mesh.device_type, 10 * batch + rank)).float().square().mean()

    loss(sharded, mesh.get_rank()).backward()
    (sum(loss(plain, rank) for rank in range(mesh.size())) / mesh.size()).backward()


def train(sharded, plain, mesh, factor=1):
    """The second step shows a gathered weight that has gone stale."""
    for batch in range(2):
        backward(sharded, plain, mesh, batch)
        assert_same_gradients(sharded, plain, factor)
        for model, rate in ((sharded, 1 / factor), (plain, 1)):
            torch.optim.SGD(model.parameters(), rate, foreach=False).step()
            model.zero_grad()


@pytest.mark.ranks(dp=4)
@BACKENDS
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_reshard_after_forward(mesh, backend, reshard):
    sharded, plain = models(mesh, options=lambda _: {"reshard_after_forward": reshard}, backend=backend, hidden=8)
    train(sharded, plain, mesh)
    sharded(rows(3, mesh.device_type, 0))
    weight = sharded.blocks[0].up.weight
    assert len(weight.to_local() if isinstance(weight, DTensor) else weight) == {True: 2, False: 8, 2: 4}[reshard]
    assert bool(graphs_compiled()) == bool(backend)


@pytest.mark.ranks(dp=4)
@BACKENDS
def test_frozen_parameters_beside_trained_ones(mesh, backend):
    def freeze(model):
        model.blocks[0].requires_grad_(False)
        model.blocks[1].up.weight.requires_grad_(False)

    train(*models(mesh, freeze, backend=backend), mesh)


@pytest.mark.ranks(dp=2)
def test_ignored_parameters_keep_each_ranks_own_gradient(mesh):
    sharded, plain = models(mesh, options=lambda model: {"ignored_params": {model.blocks[0].up.weight}})
    backward(sharded, plain, mesh)
    ignored = sharded.blocks[0].up.weight
    assert type(ignored) is nn.Parameter
    assert not torch.allclose(ignored.grad, plain.blocks[0].up.weight.grad)
    torch.distributed.all_reduce(ignored.grad.div_(2))
    assert_same_gradients(sharded, plain)


HYBRID = pytest.mark.parametrize(
    "layout",
    [
        pytest.param("fsdp", marks=pytest.mark.ranks(dp=4)),
        pytest.param("hsdp", marks=pytest.mark.ranks(replicate=2, dp=2)),
    ],
)


@HYBRID
@pytest.mark.parametrize("divisor", [None, 1.0, 8.0])
def test_divide_factor(mesh, layout, divisor):
    sharded, plain = models(mesh)
    for unit in sharded.blocks:
        unit.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.
        if divisor:
            unit.set_gradient_divide_factor(divisor)
    train(sharded, plain, mesh, factor=4 / (divisor or 4))


@HYBRID
def test_a_reduction_in_float16_does_not_overflow_where_the_mean_fits(mesh, layout):
    sharded, plain = models(mesh, options=lambda _: {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)})
    for model in (sharded, plain):
        # The last bias gets 24,000 on every rank. Four times that is past float16's 65,504.
        (model(rows(1, mesh.device_type, 0)).sum() * 24_000).backward()
    assert_same_gradients(sharded, plain, rtol=2e-3, atol=1e-2)
    assert sharded.blocks[1].down.bias.grad.dtype == torch.float32


@HYBRID
@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_accumulation_that_puts_off_each_reduction(mesh, layout, reduce_dtype):
    sharded, plain = models(mesh, options=lambda _: {"mp_policy": MixedPrecisionPolicy(reduce_dtype=reduce_dtype)})
    for batch in range(5):
        sharded.set_requires_gradient_sync(batch >= 2)
        sharded.set_requires_all_reduce(batch == 4)
        sharded.set_reshard_after_backward(batch != 0)
        backward(sharded, plain, mesh, batch)
    assert_same_gradients(sharded, plain)


def by_columns(model):
    return {"shard_placement_fn": lambda parameter: Shard(-1) if parameter.ndim == 2 else None}


@pytest.mark.ranks(dp=2)
def test_sharding_the_second_dimension(mesh):
    sharded, plain = models(mesh, options=by_columns, hidden=8)
    assert sharded.blocks[0].up.weight.to_local().shape == (8, mlp.WIDTH // 2)
    train(sharded, plain, mesh)


@pytest.mark.ranks(dp=2)
def test_uneven_shards_of_the_second_dimension(mesh):
    if torch.__version__ >= "2.16":
        train(*models(mesh, options=by_columns), mesh)
    else:
        with pytest.raises(NotImplementedError, match="uneven sharding on dim 1"):
            models(mesh, options=by_columns)


@pytest.mark.ranks(dp=2)
def test_resharding_frees_the_gathered_weight(mesh):
    sharded, _ = models(mesh)
    gathered = []
    sharded.blocks[0].up.register_forward_pre_hook(lambda layer, _: gathered.append(layer.weight))
    sharded(rows(3, mesh.device_type, 0))
    assert gathered[0].untyped_storage().size() == 0


@pytest.mark.ranks(dp=2)
def test_offloading_to_the_cpu(mesh):
    sharded, plain = models(mesh, options=lambda _: {"offload_policy": CPUOffloadPolicy(pin_memory=False)})
    for batch in range(2):
        backward(sharded, plain, mesh, batch)
    assert_same_gradients(sharded, plain, check_device=False)


@pytest.mark.ranks(dp=1)
@pytest.mark.parametrize("divisor", [None, 2.0])
def test_one_rank(mesh, divisor):
    sharded, plain = models(mesh)
    for unit in sharded.blocks if divisor else ():
        unit.set_gradient_divide_factor(divisor)
    train(sharded, plain, mesh, factor=1 / (divisor or 1))


@HYBRID
def test_hooks_see_the_reduced_gradient(mesh, layout):
    (sharded, plain), seen = models(mesh), []
    for unit in sharded.blocks:
        unit.set_all_reduce_hook(lambda reduced: reduced.mul_(3))
    sharded.blocks[0].up.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    backward(sharded, plain, mesh)
    assert_same_gradients(sharded, plain, factor=3)
    torch.testing.assert_close([each.full_tensor() for each in seen], [3 * plain.blocks[0].up.bias.grad])


@pytest.mark.ranks(dp=2)
def test_gathering_ahead_into_the_groups_own_memory(mesh):
    sharded, plain = models(mesh)
    for unit in sharded.blocks:
        unit.set_allocate_memory_from_process_group_for_comm(True)
    x = rows(3, mesh.device_type, 0)
    with torch.no_grad():
        sharded(x)
    sharded.blocks[1].unshard(async_op=True).wait()
    assert torch.equal(sharded.blocks[1].up.weight, plain.blocks[1].up.weight)
    train(sharded, plain, mesh)
    with torch.inference_mode():
        torch.testing.assert_close(sharded(x), plain(x))


@pytest.mark.ranks(dp=2)
def test_freezing_between_steps(mesh):
    sharded, plain = models(mesh)
    for is_trained in (True, False, True):
        for model in (sharded, plain):
            model.blocks[0].up.requires_grad_(is_trained)
        train(sharded, plain, mesh)


@pytest.mark.ranks(dp=2)
def test_a_weight_with_its_own_all_gather(mesh, monkeypatch):
    """A tensor may choose the form in which it travels, as torchao's float8 weights do. Here all tensors do."""

    def before(self, mesh, size, stride, module, policy):
        return (self.double() * 2 if self.ndim == 2 else self * 2,), 2

    def after(self, gathered, scale, dtype, *, out=None):
        weight = (gathered[0] / scale).to(dtype)
        if out is None:
            return weight, (weight,)
        out.data.copy_(weight)

    monkeypatch.setattr(torch.Tensor, "fsdp_pre_all_gather", before, raising=False)
    monkeypatch.setattr(torch.Tensor, "fsdp_post_all_gather", after, raising=False)
    train(*models(mesh, hidden=8), mesh)


@pytest.mark.ranks(replicate=2, dp=2)
@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has no dp_mesh_dims")
@pytest.mark.parametrize("axes", [{"shard": "dp", "replicate": "replicate"}, {"shard": ("replicate", "dp")}], ids=str)
def test_parameters_that_are_dtensors_on_the_whole_mesh(mesh, axes):
    sharded, plain = (seeded(lambda: mlp.MLPBlock(8), mesh.device_type) for _ in range(2))
    fully_shard(distribute_module(sharded, mesh), mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(**axes))
    x = rows(8, mesh.device_type, 0)
    sharded(distribute_tensor(x, mesh, [Shard(0)] * 2)).to_local().square().mean().backward()
    plain(x).square().mean().backward()
    assert_same_gradients(sharded, plain)
    assert len(sharded.up.weight.to_local()) == (4 if "replicate" in axes else 2)


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("with_tp", [False, True])
def test_replicate_averages_without_sharding(mesh, with_tp):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    copied, plain = (seeded(mlp.TwoMLPs, mesh.device_type) for _ in range(2))
    replicate(parallelize_module(copied, mesh["tp"], mlp.TP_PLAN) if with_tp else copied, mesh=mesh["dp"])
    copied(rows(3, mesh.device_type, mesh["dp"].get_local_rank())).square().mean().backward()
    plain(torch.cat([rows(3, mesh.device_type, seed) for seed in (0, 1)])).square().mean().backward()
    assert_same_gradients(copied, plain)
    assert copied.blocks[0].up.weight.placements[0].is_replicate()


@pytest.mark.ranks(dp=2)
def test_what_cannot_be_sharded_is_refused(mesh, device):
    refusals = [
        ("non-contiguous", torch.ones(4, 2).T, Shard(0)),
        ("invalid for 2D", torch.ones(2, 2), Shard(2)),
    ]
    for words, weight, placement in refusals:
        with pytest.raises((AssertionError, NotImplementedError), match=words):
            holder = nn.ParameterList([weight.to(device)])
            fully_shard(nn.Sequential(holder), mesh=mesh, shard_placement_fn=lambda _, chosen=placement: chosen)


@pytest.mark.ranks(dp=4)
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_from_the_meta_device_with_empty_shards(mesh, assign):
    source, plain = models(mesh, hidden=3)
    with torch.device("meta"):
        sharded = mlp.TwoMLPs(3)
    for module in (*sharded.blocks, sharded):
        fully_shard(module, mesh=mesh)
    if not assign:
        sharded.to_empty(device=mesh.device_type)
    sharded.load_state_dict(source.state_dict(), assign=assign)
    train(sharded, plain, mesh)
