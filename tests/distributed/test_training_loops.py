"""What a training loop does around the compiled 2D model."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

from against_one_process import assert_same_gradients, graphs_compiled, seeded, whole
from known import known_bug
from rankwise import assert_parity
from rankwise.models import mlp

pytestmark = pytest.mark.ranks(dp=2, tp=2)


def plain_model(mesh, seed=0):
    return seeded(mlp.TwoMLPs, mesh.device_type, seed)


def sharded_model(mesh, seed=0):
    model = parallelize_module(plain_model(mesh, seed), mesh["tp"], mlp.TP_PLAN)
    for index, block in enumerate(model.blocks):
        compiled = torch.compile(checkpoint_wrapper(block), backend="aot_eager", dynamic=True, fullgraph=True)
        model.blocks[index] = fully_shard(compiled, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def loss_on(model, mesh, batch, dp_rank):
    generator = torch.Generator().manual_seed(10 * batch + dp_rank)
    x, target = torch.randn(2, 12 + batch, mlp.WIDTH, generator=generator).to(mesh.device_type)
    return (model(x.clone().requires_grad_()) - target).square().sum(1).mean()


def backward_sharded(model, mesh, batch):
    loss_on(model, mesh, batch, mesh["dp"].get_local_rank()).backward()


def backward_plain(model, mesh, batch):
    (sum(loss_on(model, mesh, batch, dp_rank) for dp_rank in range(2)) / 2).backward()


def assert_same(sharded, plain, read):
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(read(ours).full_tensor(), read(theirs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1


@pytest.mark.parametrize("sync_every_batch", [True, pytest.param(False, marks=pytest.mark.periodic)])
def test_gradient_accumulation(mesh, sync_every_batch):
    sharded, plain = sharded_model(mesh), plain_model(mesh)
    for batch in range(3):
        sharded.set_requires_gradient_sync(sync_every_batch or batch == 2)
        backward_sharded(sharded, mesh, batch)
        backward_plain(plain, mesh, batch)
    assert_same(sharded, plain, lambda parameter: parameter.grad)


def test_gradient_clipping(mesh):
    sharded, plain = sharded_model(mesh), plain_model(mesh)
    backward_sharded(sharded, mesh, 0)
    backward_plain(plain, mesh, 0)
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    assert norm > 0.5
    torch.testing.assert_close(torch.nn.utils.clip_grad_norm_(sharded.parameters(), 0.5).full_tensor(), norm)
    assert_same(sharded, plain, lambda parameter: parameter.grad)


@pytest.mark.periodic
def test_resuming_from_a_checkpoint_continues_the_run(mesh, shared_tmp_path):
    def with_optimizer(model):
        return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def train(model, optimizer, backward, batches):
        for batch in batches:
            backward(model, mesh, batch)
            optimizer.step()
            optimizer.zero_grad()

    first = with_optimizer(sharded_model(mesh))
    train(*first, backward_sharded, [0, 1])
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True)), checkpoint_id=shared_tmp_path)

    resumed = with_optimizer(sharded_model(mesh, seed=1))
    weights, moments = get_state_dict(*resumed)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=shared_tmp_path)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=moments)
    train(*resumed, backward_sharded, [2, 3])

    plain = with_optimizer(plain_model(mesh))
    train(*plain, backward_plain, range(4))
    assert_same(resumed[0], plain[0], lambda parameter: parameter.detach())


@pytest.mark.parametrize("target", [pytest.param("fsdp_tp", marks=pytest.mark.periodic), "fsdp", "plain"])
def test_a_checkpoint_from_hsdp_loads_on_another_mesh(mesh, shared_tmp_path, target):
    hybrid, plain = fully_shard(plain_model(mesh), mesh=mesh), plain_model(mesh)
    dcp.save(get_model_state_dict(hybrid), checkpoint_id=shared_tmp_path)
    loaded = sharded_model(mesh, seed=1) if target == "fsdp_tp" else plain_model(mesh, seed=1)
    if target == "fsdp":
        fully_shard(loaded, mesh=torch.distributed.init_device_mesh(mesh.device_type, (4,)))
    dcp.load(weights := get_model_state_dict(loaded), checkpoint_id=shared_tmp_path)
    set_model_state_dict(loaded, weights)
    for model in (loaded, plain):
        loss_on(model, mesh, 0, dp_rank=0).backward()
    torch.testing.assert_close([whole(p) for p in loaded.parameters()], list(plain.parameters()), rtol=0, atol=0)
    assert_same_gradients(loaded, plain)


@pytest.mark.parametrize("from_first_rank", [False, True])
def test_a_full_state_dict_loads_into_fsdp_with_tp(mesh, rank, from_first_rank):
    loaded, plain = parallelize_module(plain_model(mesh, seed=1), mesh["tp"], mlp.TP_PLAN), plain_model(mesh)
    fully_shard(loaded, mesh=mesh["dp"])
    weights = {} if from_first_rank and rank else plain.state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_first_rank)
    set_model_state_dict(loaded, weights, options=options)
    gathered = get_model_state_dict(loaded, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(gathered, dict(plain.state_dict()), rtol=0, atol=0)
    backward_sharded(loaded, mesh, 0)
    backward_plain(plain, mesh, 0)
    assert_same_gradients(loaded, plain)


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=known_bug("compiled-tp-under-ddp"))])
def test_ddp_with_tp(mesh, backend):
    model, plain = parallelize_module(plain_model(mesh), mesh["tp"], mlp.TP_PLAN), plain_model(mesh)
    for block in model.blocks if backend else ():
        block.compile(backend=backend, dynamic=False)
    _pre_dp_module_transform(model)  # DDP then sees each parameter's local shard.
    ddp = torch.nn.parallel.DistributedDataParallel(model, device_mesh=mesh["dp"])
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (ddp, plain)]
    for _ in range(2):
        backward_sharded(ddp, mesh, 0)
        backward_plain(plain, mesh, 0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(loss_on(ddp, mesh, 0, dp_rank=0), loss_on(plain, mesh, 0, dp_rank=0))
    assert bool(graphs_compiled()) == bool(backend)


@pytest.mark.periodic
@pytest.mark.parametrize(("fsdp", "dtype"), [("fsdp1", "bfloat16"), ("fsdp2", "bfloat16"), ("fsdp2", "float32")])
def test_train_then_evaluate_then_save(mesh, fsdp, dtype):
    recipe = {"data_parallel": fsdp, "dtype": dtype, "steps": 3, "backend": "aot_eager"}
    verdict = assert_parity(mlp.build, mlp.inputs, mesh=mesh, tp_plan=mlp.TP_PLAN, **recipe)
    assert [record.step for record in verdict.steps if record.stage == "compiled"] == [1, 2, 3]
