"""Functional collectives, and the c10d calls that Dynamo turns into them, against arithmetic on all ranks' inputs."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._subclasses import FakeTensor, FakeTensorMode

from against_one_process import graphs_compiled
from compiled import compiled, values
from known import known_bug

pytestmark = [pytest.mark.ranks(tp=2), pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")]


def swapped_halves(a, b, rank):
    return torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]])


# A collective on this rank's tensor, and its result on a rank, given the two ranks' tensors.
DIFFERENTIABLE = {
    "all_reduce": [
        (lambda x, group: funcol.all_reduce(x, "SUM", group), lambda a, b, rank: a + b),
        (
            lambda x, group: torch.cat(funcol.all_reduce_coalesced([x, x.sin()], "sum", group)),
            lambda a, b, rank: torch.cat([a + b, a.sin() + b.sin()]),
        ),
    ],
    "all_gather": [
        (lambda x, group: funcol.all_gather_tensor(x, 0, group), lambda a, b, rank: torch.cat([a, b])),
        (lambda x, group: funcol.all_gather_tensor_autograd(x, 0, group), lambda a, b, rank: torch.cat([a, b])),
        (lambda x, group: funcol.all_gather_into_tensor_coalesced([x], group)[0], lambda a, b, _: torch.cat([a, b])),
    ],
    "all_gather_along_later_dimensions": [
        (lambda x, group: funcol.all_gather_tensor(x, 1, group), lambda a, b, rank: torch.cat([a, b], 1)),
        (lambda x, group: funcol.all_gather_tensor(x[None], 2, group), lambda a, b, _: torch.cat([a, b], 1)[None]),
    ],
    "reduce_scatter": [
        (lambda x, group: funcol.reduce_scatter_tensor(x, "sum", 0, group), lambda a, b, r: (a + b).chunk(2)[r]),
        (lambda x, group: funcol.reduce_scatter_tensor(x, "sum", 1, group), lambda a, b, r: (a + b).chunk(2, 1)[r]),
        (
            lambda x, group: funcol.reduce_scatter_tensor_autograd(x, "sum", 0, group),
            lambda a, b, rank: (a + b).chunk(2)[rank],
        ),
        (
            lambda x, group: funcol.reduce_scatter_tensor_coalesced([x], "sum", [0], group)[0],
            lambda a, b, rank: (a + b).chunk(2)[rank],
        ),
        (
            lambda x, group: funcol.reduce_scatter_tensor_coalesced([x], "sum", [1], group)[0],
            lambda a, b, rank: (a + b).chunk(2, 1)[rank],
        ),
    ],
    "all_to_all": [
        (lambda x, group: funcol.all_to_all_single(x, None, None, group), swapped_halves),
        (
            lambda x, group: funcol.all_to_all_single_autograd(x, [(1, 3)[dist.get_rank()]] * 2, [1, 3], group),
            lambda a, b, rank: torch.cat([a.split([1, 3])[rank], b.split([1, 3])[rank]]),
        ),
        (lambda x, group: funcol.permute_tensor(x.flatten(), [1, 0], group), lambda a, b, r: (b, a)[r].flatten()),
    ],
}


def in_eager_and_compiled(function, fullgraph=True):
    """The graph returns the shapes too, since a wrong shape in tracing need not change a value."""

    def with_shapes(*args):
        results = function(*args)
        return results, [tuple(result.shape) for result in results]

    def run_compiled(*args):
        results, shapes = compiled(with_shapes, fullgraph=fullgraph)(*args)
        assert shapes == [result.shape for result in results]
        return results

    return function, run_compiled


def inputs_of_both(mesh):
    return [values(mesh, seed=seed) for seed in range(2)]


@pytest.mark.parametrize("kind", DIFFERENTIABLE)
def test_values_and_gradients(mesh, rank, kind):
    """The loss is the sum of both ranks' losses."""
    collectives, formulas = zip(*DIFFERENTIABLE[kind], strict=True)

    def loss(results, rank):
        return sum((result * values(mesh, result.shape, 2 + rank)).sum() for result in results)

    both = [x.requires_grad_() for x in inputs_of_both(mesh)]
    expected = [[formula(*both, each) for formula in formulas] for each in range(2)]
    (loss(expected[0], 0) + loss(expected[1], 1)).backward()
    # On torch 2.11, a gather along a later dimension breaks the graph.
    fullgraph = kind != "all_gather_along_later_dimensions" or torch.__version__ >= "2.12"
    for function in in_eager_and_compiled(lambda x: [collective(x, mesh) for collective in collectives], fullgraph):
        x = inputs_of_both(mesh)[rank].requires_grad_()
        results = function(x)
        loss(results, rank).backward()
        torch.testing.assert_close((results, x.grad), (expected[rank], both[rank].grad))


def test_collectives_without_a_gradient(mesh, rank):
    traces_wait = torch.__version__ >= "2.12"

    def collectives(x):
        largest = funcol.all_reduce(x, "max", mesh)
        return [funcol.broadcast(x, 1, mesh), largest.wait() if traces_wait else funcol.wait_tensor(largest)]

    a, b = both = inputs_of_both(mesh)
    for function in in_eager_and_compiled(collectives):
        torch.testing.assert_close(function(both[rank]), [b, a.maximum(b)])


@pytest.mark.ranks(dp=2, tp=2)
def test_every_way_to_name_a_group(mesh, device, rank):
    group = mesh["tp"].get_group()
    members = dist.get_process_group_ranks(group)
    x = torch.tensor([float(rank)], device=device)
    forms = [group, mesh["tp"], (mesh, 1), members]
    for function in in_eager_and_compiled(lambda: [funcol.all_gather_tensor(x, 0, form) for form in forms]):
        assert [result.tolist() for result in function()] == [members] * len(forms)
    assert funcol.all_gather_tensor(x, 0, group.group_name).tolist() == members
    for form in forms:
        assert funcol._resolve_group_name(form) == group.group_name
        assert funcol._expand_group(form)[1:] == (members, 2)
    assert funcol._expand_group([[0, 1], [2, 3]])[1:] == ([0, 1, 2, 3], 2)


class AsModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_c10d_calls_are_traced(mesh, rank):
    blocking_calls_return_none = torch.__version__ >= "2.13"

    def in_place(x):
        total, largest, gathered, scattered = x.clone(), x.clone(), x.new_empty(8, 6), x.new_empty(2, 6)
        swapped, parts = torch.empty_like(x), [x * 0, x * 0]
        returned = [
            dist.all_reduce(total),
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=dist.group.WORLD),
            dist.all_gather_into_tensor(gathered, x),
            dist.reduce_scatter_tensor(scattered, x, op=dist.ReduceOp.MIN),
            dist.all_to_all_single(swapped, x),
            dist.all_gather(parts, x),
        ]
        # Before torch 2.13, a traced call returns its output.
        assert not blocking_calls_return_none or all(each is None for each in returned)
        return [total, largest, gathered, scattered, swapped, *parts]

    a, b = both = inputs_of_both(mesh)
    expected = [a + b, a.maximum(b), torch.cat(both), a.minimum(b).chunk(2)[rank], swapped_halves(a, b, rank)]
    exported = torch.export.export(AsModule(in_place), (a,), strict=False).module()
    for function in (*in_eager_and_compiled(in_place), exported):
        torch.testing.assert_close(function(both[rank]), [*expected, a, b])


@known_bug("compiled-gather-of-scalars")
def test_a_gather_of_scalars_is_traced(mesh, rank):
    def gather(x):
        sums = [x.new_empty(()), x.new_empty(())]
        dist.all_gather(sums, x.sum())
        return sums

    both = inputs_of_both(mesh)
    for function in in_eager_and_compiled(gather):
        torch.testing.assert_close(function(both[rank]), [x.sum() for x in both])


def test_an_asynchronous_c10d_call_breaks_the_graph(mesh, rank):
    def total(x):
        x = x * 2
        dist.all_reduce(x, async_op=True).wait()
        return x + 1

    a, b = both = inputs_of_both(mesh)
    torch.testing.assert_close(compiled(total, fullgraph=False)(both[rank]), 2 * (a + b) + 1)
    assert graphs_compiled() == 2


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 does not trace messages")
def test_messages_between_two_ranks_are_traced(mesh, rank):
    def one_by_one(x):
        received = torch.empty_like(x)
        for request in (dist.isend(x, 1 - rank), dist.irecv(received, 1 - rank)):
            request.wait()
        return received

    def in_a_batch(x):
        received = torch.empty_like(x)
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for request in dist.batch_isend_irecv(batch):
            request.wait()
        return received

    def in_functional_forms(x):
        """What Dynamo puts in their place."""
        received = [torch.empty_like(x) for _ in range(3)]
        peer = 1 - rank
        pending = [funcol.isend_inplace(x, peer), funcol.irecv_inplace(received[0], peer)]
        pending += [
            funcol.isend_inplace(x, None, group_dst=peer),
            funcol.irecv_inplace(received[1], None, group_src=peer),
        ]
        pending += funcol.batch_p2p_ops_inplace(["isend", "irecv"], [peer] * 2, [0, 0], [x, received[2]], "")
        for request in pending:
            request.wait()
        return received

    both = inputs_of_both(mesh)
    torch.testing.assert_close(in_functional_forms(both[rank]), [both[1 - rank]] * 3)
    with torch._dynamo.config.patch(enable_p2p_compilation=True):
        for function in (one_by_one, in_a_batch):
            torch.testing.assert_close(compiled(function, backend="eager")(both[rank]), both[1 - rank])


def test_a_pending_result_is_waited_for_at_its_first_use_and_not_by_a_view(mesh, rank):
    a, b = both = inputs_of_both(mesh)
    pending = funcol.all_reduce(both[rank], "sum", mesh)
    views = [pending.view(-1), pending.t()]
    assert [type(each) for each in (pending, *views)] == [funcol.AsyncCollectiveTensor] * 3
    assert not pending.completed
    assert torch._C._distributed_c10d._get_work_registry_size() == 1

    used = pending + 0
    assert type(used) is torch.Tensor
    assert pending.completed
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    torch.testing.assert_close(
        [used, pending + 0, *(view + 0 for view in views)], [a + b] * 2 + [(a + b).view(-1), (a + b).t()]
    )


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 waits for such a gather at once")
def test_a_gather_along_a_later_dimension_stays_pending_where_a_view_will_do(mesh, rank):
    both = [x[:1] for x in inputs_of_both(mesh)]
    gathered = funcol.all_gather_tensor(both[rank], 1, mesh)
    assert isinstance(gathered, funcol.AsyncCollectiveTensor)
    assert torch.equal(gathered, torch.cat(both, 1))


def test_nothing_is_pending_under_fake_tensors(mesh):
    with FakeTensorMode():
        assert funcol._are_we_tracing()
        assert type(funcol.all_reduce(torch.ones(2), "sum", mesh)) is FakeTensor


def test_a_pending_result_can_be_read_from_python(mesh, device, rank):
    def pending():
        return funcol.all_reduce(torch.tensor([rank + 1], device=device), "sum", mesh)

    assert pending().tolist() == pending().wait().tolist() == [3]
    assert repr(pending()).startswith("AsyncCollectiveTensor(tensor([3]")
    assert device.type != "cpu" or pending().numpy().tolist() == [3]


def test_the_shapes_of_the_forms_that_inductor_rewrites_collectives_to(mesh):
    operators, name = torch.ops._c10d_functional, mesh.get_group().group_name
    x = torch.empty(4, 6, device="meta")
    assert operators.all_reduce_(x, "sum", name) is x
    assert operators.broadcast_(x, 0, name) is x
    assert [each.shape for each in operators.all_reduce_coalesced_([x], "sum", name)] == [(4, 6)]
    assert operators.all_gather_into_tensor_out(x, 2, name, out=x.new_empty(8, 6)).shape == (8, 6)
    assert operators.reduce_scatter_tensor_out(x, "sum", 2, name, out=x.new_empty(2, 6)).shape == (2, 6)


def test_a_graph_can_wait_for_a_c10d_call_that_is_in_flight(mesh, rank):
    a, b = both = inputs_of_both(mesh)
    in_flight = torch._C._distributed_c10d._get_work_registry_size
    total = both[rank].clone()
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(total, async_op=True)
        assert in_flight() == 1
        torch.testing.assert_close(compiled(lambda x: funcol.wait_tensor(x) * 2)(total), 2 * (a + b))
    request = dist.all_reduce(total, async_op=True)
    assert in_flight() == 0
    request.wait()


def test_what_a_collective_cannot_do_is_refused(mesh):
    x = values(mesh, (3, 2))
    with pytest.raises(AssertionError, match="must be a multiple of group_size"):
        funcol.reduce_scatter_tensor(x, "sum", 0, mesh)
    with pytest.raises(AssertionError, match="must be a multiple of group_size"):
        funcol.reduce_scatter_tensor_coalesced([x], "sum", [0], mesh)
    with pytest.raises(AssertionError, match="specified together"):
        funcol.all_to_all_single(x, [1, 2], None, mesh)
    with pytest.raises(ValueError, match="Unsupported group type"):
        funcol.all_reduce(x, "sum", 0)
