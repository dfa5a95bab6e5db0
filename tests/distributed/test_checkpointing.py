"""Both forms of torch.utils.checkpoint, against the same function without it."""

import functools
import weakref

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy, checkpoint

from against_one_process import assert_same_gradients, graphs_compiled, rows, seeded
from rankwise.models import mlp

FORMS = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "hooks"])
ONE_RANK = pytest.mark.ranks(1)


class Noisy(mlp.MLPBlock):
    """It draws, takes a value that is no tensor, and returns one that needs no gradient."""

    calls = 0

    def forward(self, x, scale=2.0):
        self.calls += 1
        y = super().forward(nn.functional.dropout(x, 0.4)) * scale
        return y, y.argmax(1)


def outcome(run, device, autocast=False):
    block, x = seeded(lambda: Noisy(16), device), rows(6, device, 1).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        y, _ = run(block, x)
    drawn_between = torch.rand(3, device=device)
    y.float().square().sum().backward()
    gradients = [tensor.grad for tensor in (x, *block.parameters())]
    return block.calls, [y, drawn_between, torch.rand(3, device=device), *gradients]


def assert_recomputes(run, device, calls=2, **options):
    count, seen = outcome(run, device, **options)
    torch.testing.assert_close(seen, outcome(lambda block, x: block(x, 3.0), device, **options)[1], rtol=0, atol=0)
    assert count == calls


@ONE_RANK
@FORMS
@pytest.mark.parametrize("autocast", [False, True])
def test_recomputation_has_the_first_calls_random_state_and_autocast(device, reentrant, autocast):
    assert_recomputes(lambda block, x: checkpoint(block, x, 3.0, use_reentrant=reentrant), device, autocast=autocast)


@ONE_RANK
@FORMS
def test_one_checkpoint_inside_another(device, reentrant):
    wrap = functools.partial(checkpoint, use_reentrant=reentrant)

    def outer(block, x):
        y, choice = wrap(block, x, 3.0)
        return y * torch.ones_like(y), choice

    assert_recomputes(lambda block, x: wrap(outer, block, x), device, calls=3)


@ONE_RANK
def test_keywords_debugging_and_a_second_backward(device):
    assert_recomputes(lambda block, x: checkpoint(block, x, scale=3.0, use_reentrant=False, debug=True), device)
    x = rows(6, device, 1).requires_grad_()
    y = checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], x.sin().exp() * x.cos())


@ONE_RANK
def test_recomputation_stops_after_the_last_saved_tensor(device):
    def ends_reached():
        ends = []
        y = checkpoint(lambda x: (x.sin(), ends.append(1))[0], rows(2, device, 0).requires_grad_(), use_reentrant=False)
        y.sum().backward()
        return len(ends)

    for stops_early in (True, False):
        with checkpointing.set_checkpoint_early_stop(stops_early):
            assert ends_reached() == (1 if stops_early else 2)
    assert ends_reached() == 1


@ONE_RANK
@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize(
    ("second", "words"),
    [(lambda x: x[1:].sin().sin(), "different metadata"), (lambda x: x.sin(), "different number of tensors")],
    ids=["shape", "count"],
)
def test_a_recomputation_that_differs_is_refused(device, second, words, debug):
    forms = iter([lambda x: x.sin().sin(), second])
    y = checkpoint(lambda x: next(forms)(x), rows(3, device, 0).requires_grad_(), use_reentrant=False, debug=debug)
    with pytest.raises(CheckpointError, match="Operations executed during" if debug else words):
        y.sum().backward()


@ONE_RANK
def test_the_reentrant_form_says_what_it_cannot_do(device):
    x = rows(3, device, 0)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        checkpoint(torch.sin, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="incompatible"):
        torch.autograd.grad(checkpoint(torch.sin, x.requires_grad_(), use_reentrant=True).sum(), x)
    with pytest.raises(ValueError, match="Unexpected keyword"):
        checkpoint(torch.sum, x, dim=0, use_reentrant=True)


@ONE_RANK
@FORMS
def test_checkpoint_sequential_recomputes_all_segments_but_the_last(device, reentrant):
    chain, plain = (seeded(lambda: nn.Sequential(*(mlp.MLPBlock(4) for _ in range(7))), device) for _ in range(2))
    calls = []
    for number, block in enumerate(chain):
        block.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    x = rows(3, device, 0).requires_grad_()
    checkpointing.checkpoint_sequential(chain, 3, x, use_reentrant=reentrant).sum().backward()
    plain(x).sum().backward()
    assert_same_gradients(chain, plain, rtol=0, atol=0)
    assert calls == [*range(7), 2, 3, 0, 1]


@ONE_RANK
@pytest.mark.parametrize("as_list", [False, True])
def test_selective_checkpointing_does_not_repeat_what_it_saved(device, as_list):
    from torch.utils.flop_counter import FlopCounterMode

    addmm = torch.ops.aten.addmm.default

    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator is addmm else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, [addmm] if as_list else policy)
    with FlopCounterMode(display=False) as both:
        assert_recomputes(lambda block, x: checkpoint(block, x, 3.0, use_reentrant=False, context_fn=contexts), device)
    assert both.get_flop_counts()["Global"][addmm.overloadpacket] == 2 * 2 * (2 * 6 * 16 * mlp.WIDTH)


def selective(function, x, policy=lambda *_: True, **options):
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, policy, **options)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@ONE_RANK
def test_what_selective_checkpointing_saved_is_used_once_and_unchanged(device):
    x = rows(3, device, 0).requires_grad_()
    y = selective(lambda x: x.sin().exp(), x).sum()
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], x.sin().exp() * x.cos())
    with pytest.raises(RuntimeError, match="backward an extra time"):
        y.backward()
    with pytest.raises(RuntimeError, match="has been mutated"):
        selective(lambda x: x.sin().mul_(2).exp(), x).sum().backward()
    selective(lambda x: x.sin().mul_(2).exp(), x, allow_cache_entry_mutation=True).sum().backward()
    torch.testing.assert_close(x.grad, (2 * x.sin()).exp() * 2 * x.cos())


@ONE_RANK
def test_a_compiled_function_stays_compiled_inside_a_selective_checkpoint(device):
    def counting(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    runs, x = [], rows(3, device, 0).requires_grad_()
    selective(torch.compile(lambda x: x.sin().exp(), backend=counting), x, lambda *_: False).sum().backward()
    torch.testing.assert_close((x.grad, len(runs)), (x.sin().exp() * x.cos(), 2))


@ONE_RANK
def test_bad_arguments_are_refused(device):
    x, contexts = rows(3, device, 0).requires_grad_(), checkpointing.create_selective_checkpoint_contexts
    refusals = {
        "only supported when use_reentrant=False": lambda: checkpoint(torch.sin, x, use_reentrant=True, debug=True),
        "determinism_check should be": lambda: checkpoint(torch.sin, x, use_reentrant=False, determinism_check="no"),
        "debug=True is incompatible": lambda: checkpoint(torch.sin, x, use_reentrant=False, debug=True, context_fn=id),
        "Unexpected keyword": lambda: checkpointing.checkpoint_sequential([torch.sin], 1, x, False, wrong=1),
        "specific OpOverload": lambda: contexts([torch.ops.aten.mm]),
        "function or a list": lambda: contexts(None),
    }
    for words, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


@ONE_RANK
@FORMS
def test_an_error_passes_through_and_no_grad_runs_once(device, reentrant):
    block, x = seeded(lambda: Noisy(16), device), rows(3, device, 0).requires_grad_()
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda x: x.sin() * (1 / 0), x, use_reentrant=reentrant)
    with torch.no_grad():
        assert (checkpoint(block, x, use_reentrant=reentrant)[0].requires_grad, block.calls) == (False, 1)


@ONE_RANK
@FORMS
def test_without_the_random_state_a_recomputation_draws_again(device, reentrant):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=reentrant, preserve_rng_state=False)
    y.sum().backward()
    assert not torch.equal(x.grad, y)


@ONE_RANK
def test_a_backward_inside_the_checkpointed_function(device):
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square()

    x = rows(3, device, 0).requires_grad_()
    for stops_early in (True, False):
        with checkpointing.set_checkpoint_early_stop(stops_early):
            y = checkpoint(slope, x, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], -2 * x.cos() * x.sin())


@ONE_RANK
def test_two_backward_calls_in_one_group_share_a_recomputation(device):
    calls, (x, w) = [], (rows(3, device, seed).requires_grad_() for seed in (0, 1))
    a, b = checkpoint(lambda x, w: (calls.append(1), x.sin(), w.cos())[1:], x, w, use_reentrant=False)
    with checkpointing.GraphExecGroup():
        a.sum().backward(retain_graph=True), b.sum().backward()
        with pytest.raises(CheckpointError, match="already unpacked"):
            a.sum().backward()
    torch.testing.assert_close((x.grad, w.grad, len(calls)), (x.cos(), -w.sin(), 2))


@ONE_RANK
def test_debugging_can_be_switched_on_from_outside(device):
    def differing():
        forms = [lambda x: x.sin(), lambda x: x.sin().sin()]
        return checkpoint(lambda x: forms.pop()(x), rows(3, device, 0).requires_grad_(), use_reentrant=False)

    with checkpointing.set_checkpoint_debug_enabled(True):
        inside = differing()
    for y, words in ((inside, "Operations executed during"), (differing(), "different number of tensors")):
        with pytest.raises(CheckpointError, match=words) as caught:
            y.sum().backward()
        assert ("Operations executed during" in str(caught.value)) == (y is inside)


@ONE_RANK
@pytest.mark.parametrize("as_list", [False, True])
def test_a_compiled_selective_checkpoint_recomputes_what_the_policy_says(device, as_list):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.sin.default else CheckpointPolicy.MUST_RECOMPUTE

    def note(graph, inputs):
        graphs.append({node.name for node in graph.graph.nodes if node.op == "call_function"})
        return make_boxed_func(graph)

    graphs, x = [], rows(3, device, 0).requires_grad_()
    saved = [torch.ops.aten.sin.default] if as_list else policy
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, saved)
    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    run = functools.partial(checkpoint, lambda x: x.sin().exp(), use_reentrant=False, context_fn=contexts)
    torch.compile(lambda x: run(x), backend=backend, fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.sin().exp() * x.cos())
    assert graphs[1] & {"sin", "exp"} == {"exp"}


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.periodic
def test_reentrant_checkpoints_under_fsdp_and_tp(mesh, device, backend):
    sharded, plain = (seeded(mlp.TwoMLPs, device) for _ in range(2))
    parallelize_module(sharded, mesh["tp"], mlp.TP_PLAN)
    for block in sharded.blocks:
        inner = torch.compile(block.forward, backend=backend, dynamic=True) if backend else block.forward
        block.forward = functools.partial(checkpoint, inner, use_reentrant=True)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(sharded, mesh=mesh["dp"])
    for count in (6, 9):
        sharded(rows(count, device, mesh["dp"].get_local_rank()).requires_grad_()).square().mean().backward()
        plain(torch.cat([rows(count, device, 0), rows(count, device, 1)])).square().mean().backward()
    assert_same_gradients(sharded, plain)
    assert bool(graphs_compiled()) == bool(backend)


@ONE_RANK
def test_a_recomputation_is_freed_by_its_backward(device):
    made = []

    def saves_its_output(x):
        made.append(weakref.ref(y := x.exp()))
        return y.sin()

    checkpoint(saves_its_output, rows(3, device, 0).requires_grad_(), use_reentrant=False).sum().backward()
    assert [reference() for reference in made] == [None, None]


@ONE_RANK
def test_a_saved_tensor_can_be_read_again_outside_backward(device):
    x = rows(3, device, 0).requires_grad_()
    y = checkpoint(torch.exp, x, use_reentrant=False)
    torch.testing.assert_close([y.grad_fn._saved_result, y.grad_fn._saved_result], [x.exp(), x.exp()])
