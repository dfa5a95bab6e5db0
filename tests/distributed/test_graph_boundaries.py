"""What a DTensor keeps as it enters and leaves a graph: through flattening, graph breaks, mutation and export."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry
from torch.distributed.tensor.parallel import parallelize_module

from against_one_process import graphs_compiled, rows, seeded, whole
from compiled import PLACEMENTS, assert_agrees, compiled, values
from known import known_bug
from rankwise.models import mlp
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(tp=2)


def description(x):
    return x.device_mesh, x.placements, x.shape, x.dtype, x.requires_grad, x._spec.shard_order


def rebuilt(x, size, stride):
    names, context = x.__tensor_flatten__()
    return DTensor.__tensor_unflatten__({name: getattr(x, name) for name in names}, context, size, stride)


def test_flattening_keeps_all_but_the_sizes_that_it_is_given(mesh):
    for placement in PLACEMENTS.values():
        for requires_grad in (False, True):
            x = place(values(mesh, (5, 3)).double().requires_grad_(requires_grad), mesh, [placement])
            again = rebuilt(x, x.shape, x.stride())
            assert (description(again), again.stride()) == (description(x), x.stride())
            assert again._local_tensor is x._local_tensor
    resized = rebuilt(x, torch.Size([7, 3]), (1, 7))
    assert (resized.shape, resized.stride(), resized._spec.shape) == ((7, 3), (1, 7), (7, 3))


@known_bug("shard-order-lost")
@pytest.mark.ranks(dp=2, tp=2)
def test_flattening_keeps_the_order_in_which_axes_cut_a_dimension(mesh):
    usual = place(values(mesh), mesh, [Shard(0), Shard(0)])
    order = (ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0)),)
    spec = DTensorSpec(mesh, usual.placements, usual._spec.tensor_meta, shard_order=order)
    x = DTensor(usual.to_local(), spec, requires_grad=False)
    assert rebuilt(x, x.shape, x.stride())._spec.shard_order == order, "order of the cuts"


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=known_bug("dynamic-output-stride"))])
def test_outputs_of_every_kind_are_as_in_eager(mesh, dynamic):
    """Flattening turns each DTensor into several of the graph's values, which shifts all that follow."""

    def mixed(scale, x, plain, y):
        return plain * 2, (x * scale).t().sin(), x.shape[0], y.detach() * 2, plain + 1, x.sum(0)

    function = compiled(mixed, dynamic=dynamic)
    strides, eager_strides = [], []
    for count in (8, 14) if dynamic else (5,):
        x = place(values(mesh, (count, 6)).requires_grad_(), mesh, [Shard(0)])
        inputs = 3, x, values(mesh, (9,)), place(values(mesh, (3, count + 2)), mesh, [Replicate()])
        for result, expected in zip(function(*inputs), mixed(*inputs), strict=True):
            assert type(result) is type(expected)
            if isinstance(expected, DTensor):
                assert description(result) == description(expected)
                strides.append(result.stride())
                eager_strides.append(expected.stride())
            torch.testing.assert_close(whole(result), whole(expected))
    assert graphs_compiled() == 1
    assert strides == eager_strides, "strides of the outputs"


def test_the_compiler_knows_which_flattened_inputs_are_parameters(mesh):
    """CUDA graphs take those for inputs that never move."""
    weight = nn.Parameter(place(values(mesh), mesh, [Shard(0)]))
    shapes = []

    def note_static_inputs(graph, inputs):
        indices = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        shapes.extend(inputs[index].shape for index in indices if isinstance(inputs[index], torch.Tensor))
        return make_boxed_func(graph.forward)

    function = compiled(lambda a, b, weight: (a + b, weight * 2), backend=aot_autograd(fw_compiler=note_static_inputs))
    function(values(mesh, (3,)), values(mesh, (1,)), weight)
    assert shapes == [(2, 6)]


def test_a_dtensor_whose_shard_is_a_subclass_too(mesh):
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = values(mesh), values(mesh, seed=1)
    local = TwoTensor(a.clone(), b.clone()).requires_grad_()
    result = compiled(torch.sin)(DTensor.from_local(local, mesh, [Shard(0)])).to_local()
    result.backward(TwoTensor(b, a).t().contiguous().t())
    torch.testing.assert_close((result.a, result.b), (a.sin(), b.sin()))
    torch.testing.assert_close((local.grad.a, local.grad.b), (a.cos() * b, b.cos() * a))


@pytest.mark.parametrize("with_gradient", [False, pytest.param(True, marks=known_bug("changed-input-with-gradient"))])
def test_inputs_that_are_changed_in_place(mesh, with_gradient):
    def update(before, x, after):
        before.add_(1)
        x.mul_(2)
        after.add_(2)
        return x + 1

    leaf = place(values(mesh).requires_grad_(with_gradient), mesh, [Shard(0)])
    before, x, after = values(mesh), leaf.clone(), values(mesh)
    result = compiled(update)(before, x, after)
    torch.testing.assert_close((before, x.full_tensor(), after), (values(mesh) + 1, values(mesh) * 2, values(mesh) + 2))
    if with_gradient:
        (result + x).sum().backward()
        assert leaf.grad.full_tensor().unique().tolist() == [4]


@pytest.mark.parametrize("name", ["shard1", "partial"])
def test_a_dtensor_crosses_graph_breaks(mesh, name):
    def in_three_graphs(x):
        y = x * 2
        torch._dynamo.graph_break()
        z = y.redistribute(mesh, [Shard(0)]).sin()
        torch._dynamo.graph_break()
        return z * y

    function = compiled(in_three_graphs, fullgraph=False)
    assert_agrees(function, lambda x: (2 * x).sin() * 2 * x, mesh, PLACEMENTS[name])
    assert graphs_compiled() == 3


def test_a_local_tensor_crosses_a_graph_break(mesh):
    """The neighbour of the known bug local-across-graph-break: here the DTensor is not kept."""

    def through_local(x):
        local = x.to_local().sin()
        torch._dynamo.graph_break()
        return DTensor.from_local(local * 2, mesh, [Shard(0)])

    assert_agrees(compiled(through_local, fullgraph=False), lambda x: x.sin() * 2, mesh, Shard(0))
    assert graphs_compiled() == 2


VIEWS = {
    "transpose": lambda x: x.t(),
    "unsqueeze": lambda x: x.unsqueeze(0),
    "unflatten": lambda x: x.view(x.shape[0], 2, 3),
}


@pytest.mark.parametrize(
    "name", ["transpose", "unsqueeze", pytest.param("unflatten", marks=known_bug("view-of-unbacked-size"))]
)
def test_a_view_of_a_size_that_comes_from_data(mesh, device, name):
    def on_kept_rows(local, keep):
        viewed = VIEWS[name](DTensor.from_local(local[keep], mesh, [Shard(0)]))
        return viewed.to_local().sin(), viewed.placements[0].is_replicate()

    function = compiled(on_kept_rows)
    local = values(mesh)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for keep in ([True, True, False, True], [False, True, False, False]):
            mask = torch.tensor(keep, device=device)
            result, is_gathered = function(local, mask)  # torch 2.16 gathers for the transpose.
            held = torch.cat([local[mask]] * 2) if is_gathered else local[mask]
            torch.testing.assert_close(result, VIEWS[name](held).sin())
    assert graphs_compiled() == 1


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer(mesh, foreach):
    start = [values(mesh, (5, 3)), values(mesh, (4,))]
    plain = [nn.Parameter(each.clone()) for each in start]
    sharded = [nn.Parameter(place(start[0], mesh, [Shard(0)])), nn.Parameter(place(start[1], mesh, [Replicate()]))]
    plain_step = torch.optim.AdamW(plain, lr=0.1).step
    optimizer = torch.optim.AdamW(sharded, lr=0.1, foreach=foreach)
    compiled_step = compiled(lambda: optimizer.step(), fullgraph=False)
    for seed in range(1, 4):
        for ours, theirs in zip(sharded, plain, strict=True):
            theirs.grad = values(mesh, theirs.shape, seed)
            ours.grad = place(theirs.grad, mesh, list(ours.placements))
        compiled_step()
        plain_step()
    torch.testing.assert_close([each.full_tensor() for each in sharded], plain)
    assert graphs_compiled() == 1


class Gathers(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh

    def forward(self, local):
        return DTensor.from_local(local.sin(), self.mesh, [Partial()]).full_tensor()


@pytest.fixture
def exportable():
    """export asks for this, and the rank ends with the test."""
    torch.utils._pytree.register_constant(DTensorSpec)


@pytest.mark.usefixtures("exportable")
@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_redistribution(mesh, rank, strict):
    program = torch.export.export(Gathers(mesh), (values(mesh),), strict=strict)
    terms = [values(mesh, seed=seed) for seed in (1, 2)]
    torch.testing.assert_close(program.module()(terms[rank]), terms[0].sin() + terms[1].sin())


@pytest.mark.usefixtures("exportable")
def test_export_of_a_tensor_parallel_model(mesh, device):
    sharded, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(sharded, mesh, mlp.TP_PLAN)
    program = torch.export.export(sharded, (rows(6, device, 0),))
    x = rows(6, device, 1)
    torch.testing.assert_close(program.module()(x), plain(x))
