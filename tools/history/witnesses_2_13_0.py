"""One test for each fix of 2.13.0.toml. It passes on torch 2.13.0, and fails once the fix is taken back."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def same_numbers_on_all_ranks():
    torch.manual_seed(0)


class Model(nn.Module):
    """Two layers, called as `run` says."""

    def __init__(self, run, width=4):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(width, width), nn.Linear(width, width), run

    def forward(self, x):
        return self.run(self, x)


def assert_same_gradients(sharded, plain, **tolerances):
    for (name, ours), theirs in zip(sharded.named_parameters(), plain.parameters(), strict=True):
        assert isinstance(ours.grad, DTensor), f"{name} has no reduced gradient"
        assert_close(ours.grad.full_tensor(), theirs.grad, **tolerances)


def with_integers(values):
    layer = nn.Linear(4, 4)
    layer.codes = nn.Parameter(values, requires_grad=False)
    return layer


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_dataclass_output(mesh):
    @dataclass
    class Output:
        logits: torch.Tensor

    plain = Model(lambda m, x: Output(m.second(m.first(x))))
    sharded, x = fully_shard(copy.deepcopy(plain), mesh=mesh), torch.randn(3, 4)
    for model in (plain, sharded):
        model(x).logits.sum().backward()
    assert_same_gradients(sharded, plain)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_two_forwards_recomputed(mesh):
    plain = Model(lambda m, x: checkpoint(lambda h: m.second(m.first(h).tanh()), x, use_reentrant=False))
    sharded, x = copy.deepcopy(plain), torch.randn(2, 3, 4, requires_grad=True)
    for unit in (sharded.first, sharded.second, sharded):
        fully_shard(unit, mesh=mesh)
    for model in (plain, sharded):
        (model(x[0]) * model(x[1])).sum().backward()
    assert_same_gradients(sharded, plain)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_recompute_input_cast(mesh):
    plain = Model(lambda m, x: m.second(checkpoint(m.first, x, use_reentrant=False).float()))
    sharded, x = copy.deepcopy(plain), torch.randn(3, 4)
    fully_shard(sharded.first, mesh=mesh, mp_policy=BF16)
    fully_shard(sharded, mesh=mesh)
    for model in (plain, sharded):
        model(x).sum().backward()
    assert_same_gradients(sharded, plain, atol=0.05, rtol=0.05)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_recompute_output_cast(mesh):
    plain = Model(lambda m, x: checkpoint(lambda h: m.second(m.first(h)), x, use_reentrant=False))
    sharded, x = copy.deepcopy(plain), torch.randn(2, 3, 4).bfloat16()
    fully_shard(sharded.first, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    fully_shard(sharded, mesh=mesh)
    (plain(x[0].float()) + plain(x[1].float())).sum().backward()
    (sharded(x[0]) + sharded(x[1])).sum().backward()
    assert_same_gradients(sharded, plain, atol=0.05, rtol=0.05)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_group_runs_partly(mesh):
    plain = Model(lambda m, x: m.first(x))
    sharded, x = copy.deepcopy(plain), torch.randn(6, 4)
    fully_shard([sharded.first, sharded.second], mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    for model in (plain, sharded):
        hidden = model(x)
        cut = hidden.detach().requires_grad_()
        for chunk in cut.chunk(3):
            model.second(chunk).square().sum().backward()
        hidden.backward(cut.grad)
    assert_same_gradients(sharded, plain)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_group_input_cast(mesh):
    model = Model(lambda m, x: m.first(x) + m.second(x))
    fully_shard([model.first, model.second], mesh=mesh, mp_policy=BF16)
    fully_shard(model, mesh=mesh)
    assert model(torch.randn(3, 4)).dtype == torch.bfloat16


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_integer_parameter(mesh):
    codes = torch.arange(4, dtype=torch.uint8)
    assert_close(fully_shard(with_integers(codes), mesh=mesh).codes.full_tensor(), codes)


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_integer_parameter_cast(mesh):
    codes = torch.arange(1001, 1005)
    layer = fully_shard(with_integers(codes), mesh=mesh, mp_policy=BF16)
    layer.unshard()
    assert layer.codes.tolist() == codes.tolist()


@pytest.mark.ranks(dp=2, tp=2, timeout=30)
def test_fsdp_tp_stale_dtype(mesh):
    class Experts(nn.Module):
        def forward(self, x):
            tokens = DTensor.from_local(x, mesh["tp"], [Shard(0)])
            return torch.baddbmm(tokens, tokens, self.weight).to_local()

    experts = Experts()
    experts.weight = nn.Parameter(distribute_tensor(torch.ones(4, 3, 3), mesh["tp"], [Shard(0)]))
    fully_shard(experts, mesh=mesh["dp"], mp_policy=BF16)
    assert_close(experts(torch.ones(2, 1, 3)), torch.full((2, 1, 3), 4.0, dtype=torch.bfloat16))


@pytest.mark.ranks(2, timeout=30)
def test_fsdp_container_with_forward(mesh):
    class Branches(nn.ModuleList):
        def forward(self, x):
            return sum(branch(x) for branch in self)

    plain, x = Branches([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.randn(3, 4)
    assert_close(fully_shard(copy.deepcopy(plain), mesh=mesh)(x), plain(x))


@pytest.mark.ranks(1, timeout=30)
def test_checkpoint_after_exception():
    def too_large(x):
        raise MemoryError("the batch is too large")

    x = torch.randn(3, requires_grad=True)
    try:
        checkpoint(too_large, x, use_reentrant=False)
    except MemoryError:
        x.sin().sum().backward()
    assert_close(x.grad, x.cos())


@pytest.mark.ranks(1, timeout=30)
def test_checkpoint_structured_argument():
    rnn, packed = nn.GRU(4, 4), pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    assert_close(checkpoint(rnn, packed, use_reentrant=False)[1], rnn(packed)[1])


ASKED = []


def save_everything(context, operator, *args, **kwargs):
    ASKED.append(operator)
    return CheckpointPolicy.MUST_SAVE


def saving_contexts():
    return create_selective_checkpoint_contexts(save_everything)


@pytest.mark.ranks(2, timeout=30)
def test_compile_ddp_drops_policy():
    def run(m, x):
        return m.second(checkpoint(torch.sin, m.first(x), use_reentrant=False, context_fn=saving_contexts))

    model = DistributedDataParallel(Model(run, width=512), bucket_cap_mb=1)
    torch.compile(model, backend="aot_eager")(torch.randn(3, 512)).sum().backward()
    assert torch.ops.aten.sin.default in ASKED


@pytest.mark.ranks(2, timeout=30)
def test_compile_async_collective_input(mesh):
    x = torch.ones(4, requires_grad=True)
    compiled = torch.compile(lambda h: (h.view(2, 2), h * 3), backend="aot_eager")
    sum(part.sum() for part in compiled(funcol.all_reduce(x, "sum", mesh))).backward()
    assert_close(x.grad, torch.full((4,), 8.0))


@pytest.mark.ranks(2, timeout=30)
def test_compile_collective_returns_tensor():
    compiled = torch.compile(lambda x: (dist.all_reduce(x), x + 1), backend="eager", fullgraph=True)
    work, _ = compiled(torch.ones(3))
    assert work is None


@pytest.mark.ranks(2, timeout=30)
def test_collective_transposed_input(mesh, rank):
    x = torch.randn(3, 4)
    assert_close(funcol.all_gather_single((x + rank).t(), 0, mesh).wait(), torch.cat([x.t(), x.t() + 1]))


@pytest.mark.ranks(4, timeout=30)
def test_mesh_unflatten_by_name(mesh):
    assert mesh._unflatten("dp", (2, 2), ("outer", "inner")).mesh.tolist() == [[0, 1], [2, 3]]


def penalty_gradient(x, convert):
    """The gradient of a penalty on a gradient, of which only one term goes through `convert`."""
    (through,) = torch.autograd.grad(convert(x).pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad((through + x).sum(), x)[0]


@pytest.mark.ranks(2, timeout=30)
def test_redistribute_second_derivative(mesh):
    whole = torch.randn(4)
    x = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    assert_close(penalty_gradient(x, lambda h: h.redistribute(mesh, [Replicate()])).full_tensor(), 6 * whole + 1)


@pytest.mark.ranks(2, timeout=30)
def test_to_local_second_derivative(mesh):
    whole = torch.randn(4)
    x = distribute_tensor(whole, mesh, [Replicate()]).requires_grad_()
    assert_close(penalty_gradient(x, DTensor.to_local).full_tensor(), 6 * whole + 1)


@pytest.mark.ranks(2, timeout=30)
def test_local_conversion_without_gradient(mesh):
    class AddConstant(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, constant):
            return x + constant

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    x, constant = (torch.randn(2, requires_grad=True) for _ in range(2))
    AddConstant.apply(*(DTensor.from_local(each, mesh, [Shard(0)]) for each in (x, constant))).sum().backward()
    assert constant.grad is None


@pytest.mark.ranks(2, timeout=30)
def test_uneven_gather_not_contiguous(mesh):
    whole = torch.randn(2, 5, 4)
    gathered = distribute_tensor(whole, mesh, [Shard(1)]).redistribute(mesh, [Replicate()])
    assert_close(gathered.view(10, 4).to_local(), whole.view(10, 4))


@pytest.mark.ranks(dp=2, tp=2, timeout=30)
def test_strided_shard_not_gathered(mesh):
    plain = nn.Linear(4, 8)
    sharded = fully_shard(parallelize_module(copy.deepcopy(plain), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    assert_close(sharded.weight.softmax(0).full_tensor(), plain.weight.softmax(0))


@pytest.mark.ranks(2, timeout=30)
def test_loss_parallel_sharded_gradient(mesh):
    whole, target, weights = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 5, 2, 3]), torch.rand(4)
    (F.cross_entropy(whole, target, reduction="none") * weights).sum().backward()
    logits = distribute_tensor(whole.detach(), mesh, [Shard(1)]).requires_grad_()
    with loss_parallel():
        losses = F.cross_entropy(logits, target, reduction="none")
        (losses * distribute_tensor(weights, mesh, [Shard(0)])).sum().backward()
    assert_close(logits.grad.full_tensor(), whole.grad)


@pytest.mark.ranks(2, timeout=30)
def test_squeeze_local_singleton(mesh):
    whole = torch.randn(2, 1, 3)
    assert_close(distribute_tensor(whole, mesh, [Shard(0)]).squeeze().full_tensor(), whole.squeeze())


@pytest.mark.ranks(2, timeout=30)
def test_stack_negative_dimension(mesh):
    whole = torch.randn(3, 4)
    x = distribute_tensor(whole, mesh, [Shard(1)])
    assert_close(torch.stack([x, -x], -1).full_tensor(), torch.stack([whole, -whole], -1))


@pytest.mark.ranks(2, timeout=30)
def test_partial_cast_to_integer(mesh):
    assert DTensor.from_local(torch.tensor([0.75]), mesh, [Partial()]).long().full_tensor().item() == 1


@pytest.mark.ranks(2, timeout=30)
def test_convolution_batch_sharded(mesh):
    images, kernel, bias = torch.randn(2, 1, 6, 6), torch.randn(2, 1, 3, 3), torch.randn(2)
    replicated = (distribute_tensor(each, mesh, [Replicate()]) for each in (kernel, bias))
    result = F.conv2d(distribute_tensor(images, mesh, [Shard(0)]), *replicated)
    assert_close(result.full_tensor(), F.conv2d(images, kernel, bias))
