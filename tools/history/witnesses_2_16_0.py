"""One test for each fix of 2.16.0.toml: it passes on torch 2.16.0, and fails once the fix is taken back."""

import copy

import pytest
import torch
import torch._dynamo
import torch._functorch.config
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

NAN = float("nan")


def effectful_double(calls):
    """An operator with an ordered side effect: it appends to `calls`."""

    @torch.library.custom_op("witness::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return 2 * x

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda ctx, grad: 2 * grad)
    double.register_effect(torch.library.EffectType.ORDERED)
    return double


@pytest.mark.ranks(4, timeout=30)
def test_fsdp_stale_post_forward_prefetch(mesh):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.aside, self.main = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.aside(x).detach() + self.main(x)

    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, 8)
    expected = model(x)
    for module in (model.aside, model.main, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=2)
    model.set_is_last_backward(False)
    model(x).sum().backward()
    assert_close(model(x), expected)


@pytest.mark.ranks(2, timeout=30)
def test_fmax_of_partial_max(mesh, rank):
    x = DTensor.from_local(torch.tensor([[NAN, 5.0], [5.0, NAN]])[rank], mesh, [Partial("max")])
    floor = torch.full((2,), 2.0)
    result = torch.fmax(x, distribute_tensor(floor, mesh, [Replicate()]))
    assert_close(result.full_tensor(), torch.fmax(x.full_tensor(), floor))


@pytest.mark.ranks(1, timeout=30)
def test_partitioner_recomputes_effect():
    calls = []
    double = effectful_double(calls)

    def step(x):
        return checkpoint(lambda x: double(x).sin(), x, use_reentrant=False)

    x = torch.ones(4, requires_grad=True)
    torch.compile(step, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert len(calls) == 1
    assert_close(x.grad, 2 * (2 * x).cos())


@pytest.mark.ranks(1, timeout=30)
def test_partitioner_budget_nothing_banned():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.native_dropout.default])

    def block(x):
        return torch.native_dropout(x, 0.5, True)[0].sin()

    def step(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    x = torch.ones(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.1):
        y = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    assert_close(x.grad, (y != 0) * 2 * (2 * x).cos())


@pytest.mark.ranks(dp=2, tp=2, timeout=30)
def test_new_ones_shard_and_partial(mesh):
    x = DTensor.from_local(torch.zeros(2, 3), mesh, [Shard(0), Partial()])
    assert_close(x.new_ones(x.shape).full_tensor(), torch.ones(4, 3))


@pytest.mark.ranks(1, timeout=30)
def test_partitioner_saves_mutated_input():
    def step(x, weight):
        return x.mul_(weight).sin()

    def gradient(function):
        weight = torch.full((4,), 3.0, requires_grad=True)
        function(torch.ones(4, requires_grad=True).clone(), weight).sum().backward()
        return weight.grad

    assert_close(gradient(torch.compile(step, backend="aot_eager", fullgraph=True)), gradient(step))


@pytest.mark.ranks(2, timeout=30)
def test_nan_to_num_of_partial_max(mesh, rank):
    x = DTensor.from_local(torch.tensor([[NAN, 5.0, NAN, -5.0], [5.0, NAN, -5.0, NAN]])[rank], mesh, [Partial("max")])
    assert_close(x.nan_to_num().full_tensor(), x.full_tensor().nan_to_num())


@pytest.mark.ranks(2, timeout=30, spawn=True)
def test_partitioner_sync_target_address(mesh, rank):
    def step(x):
        return funcol.all_reduce(x.sin(), "sum", mesh).sin() * torch.sym_max(x.shape[0], 5)

    # Left to themselves, rank 0 would repeat the all-reduce in backward, and rank 1 would not.
    x = torch.ones(4, requires_grad=True)
    with torch._functorch.config.patch(_sync_decision_cross_ranks=True, activation_memory_budget=rank):
        y = torch.compile(step, backend="aot_eager", dynamic=True, fullgraph=True)(x)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(step(x).sum(), x))


@pytest.mark.ranks(1, timeout=30)
def test_fsdp_one_rank_extension_inputs(mesh):
    class Scaled(torch.Tensor):
        """Travels as half of its values and the factor two."""

        @staticmethod
        def __new__(cls, inner):
            return cls._make_wrapper_subclass(
                cls, inner.shape, strides=inner.stride(), storage_offset=inner.storage_offset()
            )

        def __init__(self, inner):
            self.inner = inner

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            args = torch.utils._pytree.tree_map_only(cls, lambda x: x.inner, args)
            return torch.utils._pytree.tree_map_only(torch.Tensor, cls, func(*args, **kwargs or {}))

        def fsdp_pre_all_gather(self, mesh):
            return (self.inner / 2, torch.tensor([2.0])), None

        def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
            halves, factor = outputs
            weight = halves * factor
            return weight, (weight,)

    model = nn.Linear(4, 4, bias=False)
    model.weight = nn.Parameter(Scaled(torch.ones(4, 4)))
    fully_shard(model, mesh=mesh)
    assert_close(model(torch.ones(4)), torch.full((4,), 4.0))


@pytest.mark.ranks(3, timeout=30)
def test_compiled_p2p_subgroup_peer(rank):
    group = dist.new_group([1, 2])

    def exchange(x):
        work = dist.isend(x, dst=2, group=group) if rank == 1 else dist.irecv(x, src=1, group=group)
        work.wait()
        return x + 1

    if rank:
        with torch._dynamo.config.patch(enable_p2p_compilation=True):
            result = torch.compile(exchange, backend="eager", fullgraph=True)(torch.full((2,), float(rank)))
        assert_close(result, torch.full((2,), 2.0))


@pytest.mark.ranks(1, timeout=30)
def test_selective_checkpoint_repeats_effect():
    calls = []
    double = effectful_double(calls)

    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE)

    x = torch.ones(4, requires_grad=True)
    checkpoint(lambda x: double(x).sin(), x, use_reentrant=False, context_fn=contexts).sum().backward()
    assert len(calls) == 1


@pytest.mark.ranks(2, timeout=30)
def test_reduction_empty_dim_list(mesh):
    x = torch.arange(8.0).view(4, 2)
    largest = distribute_tensor(x, mesh, [Shard(0)]).amax(dim=[], keepdim=True)
    assert_close(largest.full_tensor(), x.amax(dim=[], keepdim=True))


@pytest.mark.ranks(2, timeout=30)
def test_half_norm_overflow(mesh):
    x = torch.full((4,), 300.0, dtype=torch.float16)
    norm = torch.linalg.vector_norm(distribute_tensor(x, mesh, [Shard(0)]))
    assert_close(norm.full_tensor(), torch.linalg.vector_norm(x))


@pytest.mark.ranks(2, timeout=30)
def test_to_local_backward_stride(mesh):
    x = distribute_tensor(torch.ones(4, 6, 8), mesh, [Replicate()]).requires_grad_()
    torch._dynamo.decorators.mark_unbacked(x, 1)
    torch.compile(lambda x: (x * 2).to_local().sin(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert_close(x.grad.full_tensor(), 2 * torch.full((4, 6, 8), 2.0).cos())


@pytest.mark.ranks(2, timeout=30)
def test_nll_loss_mean_of_means(mesh):
    scores, target = torch.arange(12.0).view(4, 3), torch.tensor([0, -100, 1, 2])
    loss = F.nll_loss(*(distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in (scores, target)))
    assert_close(loss.full_tensor(), F.nll_loss(scores, target))


@pytest.mark.ranks(1, timeout=30)
def test_checkpoint_keyword_collision():
    x = torch.ones(4, requires_grad=True)
    checkpoint(lambda x, fn: fn(x), x, use_reentrant=False, fn=torch.sin).sum().backward()
    assert_close(x.grad, x.cos())


@pytest.mark.ranks(replicate=2, dp=2, timeout=30)
def test_hsdp_partial_reduce_layout(mesh):
    class Experts(nn.ModuleList):
        def forward(self, x, expert):
            return self[expert](x)

    torch.manual_seed(0)
    reference = Experts(nn.Linear(4, 4) for _ in range(2))
    model = fully_shard(copy.deepcopy(reference), mesh=mesh)
    for expert, x in enumerate(torch.randn(2, 4)):
        model.set_requires_all_reduce(expert == 1)
        for each in (model, reference):
            each(x, expert).sum().backward()
    assert_close(model[1].weight.grad.full_tensor(), reference[1].weight.grad)


@pytest.mark.ranks(2, timeout=30)
def test_scaled_mm_broadcast_scale(mesh):
    ones = torch.ones(16, 32).to(torch.float8_e4m3fn)
    left, right = (DTensor.from_local(ones, mesh, [placement]) for placement in (Partial(), Replicate()))
    rows, columns = (DTensor.from_local(torch.full(shape, 2.0), mesh, [Replicate()]) for shape in ((16, 1), (1, 16)))
    product = torch._scaled_mm(left, right.t(), rows, columns, out_dtype=torch.bfloat16)
    assert_close(product.full_tensor(), torch.full((16, 16), 256.0, dtype=torch.bfloat16))


@pytest.mark.ranks(2, timeout=30)
def test_as_strided_permutation(mesh):
    x = torch.arange(24.0).view(4, 6)
    rows = distribute_tensor(x, mesh, [Shard(0)]).requires_grad_()
    transposed = torch.compile(lambda x: x.t(), backend="aot_eager", fullgraph=True)(rows)
    assert_close(transposed.full_tensor(), x.t())


@pytest.mark.ranks(1, timeout=30)
def test_fsdp_one_rank_divide_factor(mesh):
    model = fully_shard(nn.Linear(4, 4, dtype=torch.float16), mesh=mesh)
    model.set_gradient_divide_factor(4.0)
    model(torch.ones(4, dtype=torch.float16)).sum().backward()
    assert_close(model.bias.grad.full_tensor(), torch.full((4,), 0.25, dtype=torch.float16))
