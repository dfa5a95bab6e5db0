"""Gradients that enter and leave a compiled graph: their placements, pending collectives, and compiled autograd."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from compiled import PLACEMENTS, assert_agrees, compiled, values
from known import known_bug
from rankwise.internals.dynamo import compiled_autograd
from rankwise.models import mlp
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(tp=2)
EAGER_AND_COMPILED = (lambda function: function, compiled)


@pytest.mark.parametrize("name", PLACEMENTS)
def test_a_gradient_may_come_in_any_placement(mesh, name):
    """The backward graph is traced for one placement, and torch must move every other gradient there."""
    function = compiled(lambda x: x * 3)
    for incoming in PLACEMENTS.values():
        assert_agrees(function, lambda x: x * 3, mesh, PLACEMENTS[name], incoming=[incoming])
    assert graphs_compiled() == 1


@pytest.mark.parametrize("detached", [True, pytest.param(False, marks=known_bug("local-across-graph-break"))])
def test_a_gradient_with_other_strides_and_an_unused_output(mesh, detached):
    x = place(values(mesh).requires_grad_(), mesh, [Shard(0)])
    used, _ = compiled(lambda x: (x.sin(), x.cos().detach() if detached else x.cos()))(x)
    gradient = values(mesh, (6, 4), seed=1)
    used.backward(place(gradient, mesh, [Shard(1)]).t())
    torch.testing.assert_close(x.grad.full_tensor(), values(mesh).cos() * gradient.t())


@pytest.mark.parametrize("gather", ["to_local", "full_tensor"])
def test_grad_placements_say_that_the_ranks_gradients_are_terms(mesh, rank, gather):
    """Each rank scales the replica by its own factor, 1 or 2, so the gradient of their sum is 3."""

    def scaled(x):
        return getattr(x, gather)(grad_placements=[Partial()]) * (rank + 1)

    # On torch 2.11, this argument of full_tensor breaks the graph.
    fullgraph = gather == "to_local" or torch.__version__ >= "2.12"
    for function in (scaled, compiled(scaled, fullgraph=fullgraph)):
        x = place(values(mesh).requires_grad_(), mesh, [Replicate() if gather == "to_local" else Shard(0)])
        function(x).sum().backward()
        assert x.grad.full_tensor().unique().tolist() == [3]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="from_local has no grad_placements in torch 2.11")
@pytest.mark.parametrize("keeps_terms", [False, True])
def test_grad_placements_of_from_local(mesh, rank, keeps_terms):
    def replica(local):
        placements = [Partial()] if keeps_terms else None
        return DTensor.from_local(local, mesh, [Replicate()], grad_placements=placements)

    local = values(mesh).requires_grad_()
    term = torch.full_like(local, rank + 1)
    replica(local).backward(DTensor.from_local(term, mesh, [Partial()]))
    assert local.grad.unique().tolist() == [rank + 1 if keeps_terms else 3]


def test_the_local_gradient_of_a_partial_is_a_replica(mesh):
    for wrap in EAGER_AND_COMPILED:
        x = place(values(mesh).requires_grad_(), mesh, [Partial()])
        wrap(lambda x: x.to_local() * 2)(x).sum().backward()
        assert x.grad.placements == (Replicate(),)
        assert x.grad.full_tensor().unique().tolist() == [2]


def test_the_gradient_of_to_local_has_the_strides_of_the_local_gradient(mesh, rank):
    x = place(values(mesh).requires_grad_(), mesh, [Shard(0)])
    gradient = values(mesh, (6, 4), seed=1).t()
    own = gradient.chunk(2)[rank].t().contiguous().t()
    (result,) = torch.autograd.grad(x.to_local(), x, own)
    assert result.stride() == (1, 4)
    torch.testing.assert_close(result.full_tensor(), gradient)


def pending_sum(mesh, local):
    result = all_reduce(local, "sum", mesh)
    assert isinstance(result, AsyncCollectiveTensor)
    return result


def pending_replica(mesh, whole):
    result = place(whole, mesh, [Partial()]).redistribute(mesh, [Replicate()], async_op=True)
    assert isinstance(result._local_tensor, AsyncCollectiveTensor)
    return result


def test_a_pending_collective_as_an_input(mesh):
    """With a gradient, this is the known bug pending-collective-input."""
    function = compiled(lambda x: x.sin())
    for seed in range(2):
        x = values(mesh, seed=seed)
        pending = pending_sum(mesh, x)
        torch.testing.assert_close(function(pending), (2 * x).sin())
        torch.testing.assert_close(function(pending_replica(mesh, x)).to_local(), x.sin())
    assert graphs_compiled() == 2


@known_bug("view-of-pending-input")
def test_the_backward_of_a_graph_whose_input_was_pending(mesh):
    x = values(mesh).requires_grad_()
    outputs = compiled(lambda h: (h.view(-1), h * 3))(pending_sum(mesh, x))
    sum(output.sum() for output in outputs).backward()
    assert x.grad.unique().tolist() == [8]


def test_a_pending_collective_as_a_gradient(mesh):
    function = compiled(lambda x: x.sin())
    x, gradient = values(mesh).requires_grad_(), values(mesh, seed=1)
    function(x).backward(pending_sum(mesh, gradient))
    torch.testing.assert_close(x.grad, 2 * gradient * x.cos())

    placed = place(x, mesh, [Replicate()])
    function(placed).backward(pending_replica(mesh, gradient))
    torch.testing.assert_close(placed.grad.full_tensor(), gradient * x.cos())


def test_an_asynchronous_redistribution_is_waited_for_in_the_graph(mesh):
    function = compiled(lambda x: x.redistribute(mesh, [Replicate()], async_op=True))
    assert_agrees(function, torch.clone, mesh, Shard(0))
    assert type(function(place(values(mesh).requires_grad_(), mesh, [Shard(0)]))._local_tensor) is torch.Tensor


@pytest.mark.parametrize("forward_is_compiled", [True, pytest.param(False, marks=pytest.mark.periodic)])
def test_compiled_autograd_under_tensor_parallelism(mesh, device, forward_is_compiled):
    sharded, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(sharded, mesh, mlp.TP_PLAN)
    model = compiled(sharded) if forward_is_compiled else sharded
    for seed in range(2):
        x = rows(6, device, seed)
        plain(x).square().sum().backward()
        loss = model(x).square().sum()
        with compiled_autograd(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_same_gradients(sharded, plain)
        sharded.zero_grad()
        plain.zero_grad()
    assert counters["compiled_autograd"]["captures"] == 1


def test_compiled_autograd_runs_a_modules_backward_hooks(mesh, device):
    """These hooks are how a compiled module would start a collective on its gradients."""
    hooked, plain = (seeded(lambda: mlp.MLPBlock(16), device) for _ in range(2))
    for block in (hooked, plain):
        block.up.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 3,))
        block.down.register_full_backward_hook(lambda module, gradients, _: (all_reduce(gradients[0], "sum", mesh),))
    x = rows(6, device, 0).requires_grad_()
    plain(x).sum().backward()
    with compiled_autograd(torch.compile(backend="aot_eager")):
        compiled(hooked)(x).sum().backward()
    assert_same_gradients(hooked, plain)
    assert counters["compiled_autograd"]["captures"] == 1


def test_compiled_autograd_recomputes_a_tensor_parallel_block_at_any_size(mesh, device):
    model, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(model, mesh, mlp.TP_PLAN)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = compiled(checkpoint_wrapper(block), dynamic=True)
    backward_graphs = []

    def compiler(graph):
        backward_graphs.append(graph)
        return torch.compile(graph, backend="aot_eager")

    compiles = []
    for count in (12, 28, 17, 22):
        x = rows(count, device, count).requires_grad_()
        plain(x).square().sum().backward()
        loss = model(x).square().sum()
        with compiled_autograd(compiler):
            loss.backward()
        assert_same_gradients(model, plain)
        compiles.append((len(backward_graphs), graphs_compiled()))
    # The first backward has no gradient to add to, and the second makes the sizes dynamic.
    assert compiles[-1] == compiles[-2]
    assert "aten.silu.default" in backward_graphs[-1].code
