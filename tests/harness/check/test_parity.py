"""`assert_parity` must fail for every planted fault, and for every way of checking nothing."""

import collections
import dataclasses
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise import UsageError
from rankwise.models import bert, mlp
from rankwise.parity.wording import Message, Note
from rankwise.records.findings import Reason
from small_models import altering, model, one, one_call, scale_gradient, two, verdict_of
from wording import says


@pytest.mark.ranks(dp=2, tp=2)
def test_a_gradient_that_is_a_thousandth_off_on_one_rank(mesh, rank):
    backend = scale_gradient(1.001 if rank == 3 else 1.0)
    verdict = verdict_of(mlp.build, one_call, mesh=mesh, tp_plan=mlp.TP_PLAN, backend=backend)
    assert (verdict.verdict, verdict.stage) == ("mismatch", "compiled")
    assert {finding.kind for finding in verdict.findings} == {"grad", "input grad"}
    assert [finding.ranks for finding in verdict.findings if finding.kind == "input grad"] == [(2, 3)]


@two
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.02)])
def test_a_scaled_gradient_is_caught_at_any_magnitude(dtype, factor):
    def scaled(layer, x):
        return layer(x).tanh()

    for magnitude in (1e-8, 1e3):
        options = {"dtype": dtype, "loss": lambda y, m=magnitude: m * y.float().square().sum(), "dynamic": "off"}
        assert verdict_of(model(scaled), one_call, **options).passed
        assert verdict_of(model(scaled), one_call, backend=scale_gradient(factor), **options).verdict == "mismatch"


@one
def test_wrong_outputs_are_named_for_what_they_are():
    changes = {
        Reason.NONFINITE_ACTUAL: lambda y: y.masked_fill(y == y.max(), torch.nan),
        Reason.DTYPE: lambda y: y.double(),
        Reason.SHAPE: lambda y: y[1:],
        Reason.ALL_ZERO: lambda y: y * 0,
        Reason.MISSING_GRADIENT: lambda y: y.detach(),
    }
    for reason, change in changes.items():
        assert verdict_of(model(), one_call, backend=altering(change)).findings[0].reason == reason


@one
def test_a_small_fault_in_a_single_call_is_not_taken_for_rounding():
    counter = itertools.count()
    verdict = verdict_of(model(), dynamic="on", backend=altering(lambda y: y * (1.002 if next(counter) == 1 else 1)))
    assert (verdict.verdict, verdict.call) == ("mismatch", 2)


@one
def test_a_threshold_that_rounding_crosses_is_no_alarm():
    def on_the_edge():
        return [torch.randn(600, mlp.WIDTH)]

    def nudged(graph, example_inputs):
        return lambda *args: graph(*(a * (1 + 2e-7) if a.shape == (600, mlp.WIDTH) else a for a in args))

    torch.manual_seed(1000)
    edge = on_the_edge()[0][0, 0].item()
    gated = model(lambda layer, x: layer(x) * (x.abs() <= abs(edge)))
    verdict = verdict_of(gated, on_the_edge, backend=nudged, dynamic="off")
    assert verdict.passed, verdict


@one
def test_a_masks_fill_value_hides_nothing():
    filled = model(lambda layer, x: layer(x).masked_fill(x > 1, torch.finfo(x.dtype).min))
    added = model(lambda layer, x: layer(x) - 1e4 * (x > 1))
    for masked, dtype, shift in ((filled, "float32", 0.01), (added, "float32", 0.01), (added, "bfloat16", 0.2)):
        options = {"dtype": dtype, "eval": True}
        assert verdict_of(masked, one_call, **options).passed
        assert verdict_of(masked, one_call, backend=altering(lambda y, s=shift: y + s), **options).verdict == "mismatch"


@one
def test_a_half_precision_side_output_loosens_no_other_tensor():
    build = model(lambda layer, x: (layer(x).tanh(), x.detach().bfloat16()))
    assert verdict_of(build, one_call).passed
    assert verdict_of(build, one_call, backend=scale_gradient(1.001)).verdict == "mismatch"


@one
def test_what_the_model_compiles_itself_is_eager_in_the_reference():
    helper = torch.compile(lambda x: x.tanh(), backend=altering(lambda y: y * 2))
    outside = torch.compiler.disable(lambda x: helper(x))
    assert verdict_of(model(lambda layer, x: outside(layer(x))), one_call).verdict == "mismatch"


@one
def test_inputs_keep_their_strides():
    def strided(layer, x):
        assert x.stride() == (0, 2)
        return layer(x)

    assert verdict_of(model(strided), lambda: [torch.randn(2 * mlp.WIDTH)[::2].expand(3, -1)]).passed


@one
@pytest.mark.filterwarnings("ignore:CUDA is not available")  # The test asks for the wrong device.
def test_what_could_not_be_checked_is_said(device):
    other = "cpu" if device.type == "cuda" else "cuda"
    silenced = model(lambda layer, x: layer(x) * 0)
    verdict = verdict_of(silenced, one_call, context=lambda: torch.autocast(other, torch.bfloat16))
    assert says(verdict, Note.STILL_ZERO)
    assert says(verdict, Note.IDLE_AUTOCAST)


@two
def test_one_call_in_eager_on_one_rank_is_uncompiled(rank):
    calls = itertools.count()

    def context():
        # Once to look for autocast, three times in the parallel stage, and three times compiled.
        return torch.compiler.set_stance("force_eager" if next(calls) == 6 and rank == 1 else "default")

    verdict = verdict_of(mlp.build, context=context)
    assert (verdict.verdict, verdict.call, verdict.ranks) == ("uncompiled", 3, (1,))


@one
def test_the_recompile_limit_is_uncompiled():
    torch._dynamo.config.recompile_limit = 2
    verdict = verdict_of(model(), dynamic="off")
    assert (verdict.verdict, verdict.call) == ("uncompiled", 3)
    assert "recompile_limit" in verdict.message


@one
@pytest.mark.parametrize("scope", ["block", "inner", "model"])
def test_one_block_that_never_compiles_is_uncompiled(scope):
    class Opaque(mlp.MLPBlock):
        forward = torch.compiler.disable(mlp.MLPBlock.forward)

    def build():
        net = mlp.TwoMLPs()
        net.blocks[1] = Opaque(16)
        return net

    verdict = verdict_of(build, one_call, compile_scope=scope)
    assert verdict.verdict == "uncompiled"
    assert says(verdict, Message.RAN_IN_EAGER) and verdict.message.startswith("blocks.1 ")


@two
@pytest.mark.parametrize("scope", ["block", "inner", "model"])
def test_a_plain_sequential_really_compiles(scope):
    verdict = verdict_of(lambda: nn.Sequential(nn.Linear(mlp.WIDTH, 4), nn.Tanh()), one_call, compile_scope=scope)
    assert verdict.passed
    assert verdict.proof.graphs == 1


@one
@pytest.mark.parametrize(("dynamic", "call"), [("on", 2), ("auto", 3)])
def test_specialising_every_shape_is_a_recompile(dynamic, call):
    specialising = model(lambda layer, x: layer(x) * sum(1 for _ in range(x.shape[0])))
    verdict = verdict_of(specialising, dynamic=dynamic)
    assert (verdict.verdict, verdict.call) == ("recompile", call)
    assert "size mismatch" in verdict.message


@one
def test_too_few_shapes_are_said_to_be_too_few():
    verdict = verdict_of(model(), lambda: mlp.inputs()[:2])
    assert verdict.passed
    assert verdict.proof.dynamic_shapes == "not exercised"


@pytest.mark.ranks(tp=2)
def test_tensor_parallelism_that_shards_nothing_does_not_pass(mesh):
    verdict = verdict_of(model(), one_call, mesh=mesh, parallelize=lambda net, mesh: net)
    assert (verdict.verdict, verdict.message) == ("error", Message.NOTHING_SHARDED.format(axis="tp"))


@one
def test_a_model_that_gives_nothing_to_compare_does_not_pass():
    assert says(verdict_of(model(lambda layer, x: layer(x) * torch.nan), one_call), Message.ALL_NONFINITE)
    assert says(verdict_of(model(lambda layer, x: None), one_call, eval=True), Message.NO_TENSORS)


@one
def test_a_model_that_differs_from_itself_is_nondeterministic():
    verdict = verdict_of(model(lambda layer, x: layer(x) * int.from_bytes(os.urandom(2))), one_call)
    assert (verdict.verdict, verdict.stage) == ("nondeterministic", "reference")


@two
def test_a_model_that_reads_its_rank_is_not():
    assert verdict_of(model(lambda layer, x: layer(x) * (1 + dist.get_rank())), one_call).passed


@pytest.mark.ranks(tp=2)
def test_dropout_under_tensor_parallelism_leaves_the_check_on(mesh):
    options = {"mesh": mesh, "tp_plan": bert.TP_PLAN, "dynamic": "off"}
    build, inputs = (lambda: bert.Encoder(1, dropout=0.2)), (lambda: bert.inputs()[:1])
    healthy = verdict_of(build, inputs, **options)
    assert healthy.passed
    assert says(healthy, Note.RANDOMNESS_OFF)
    assert "grad layers.0.key.bias" in healthy.too_noisy
    assert verdict_of(build, inputs, backend=scale_gradient(1.001), **options).verdict == "mismatch"


@one
def test_where_float64_cannot_serve_the_working_dtype_stands_in():
    noisy = model(lambda layer, x: layer(x) + 1e-3 * torch.rand_like(x))
    single = model(lambda layer, x: layer(x) * x.view(torch.int32).sign())
    # In float64 this is another function, whose distance from eager is no measure of rounding.
    by_dtype = model(lambda layer, x: layer(x) * (1 + 1e6 * torch.finfo(x.dtype).eps))
    for build in (noisy, single, by_dtype):
        healthy = verdict_of(build, one_call)
        assert healthy.passed
        assert says(healthy, Note.NO_FLOAT64)
        assert verdict_of(build, one_call, backend=scale_gradient(1.001)).verdict == "mismatch"


@one
def test_autocast_applies_to_the_reference_too(device):
    assert verdict_of(mlp.build, one_call, context=lambda: torch.autocast(device.type, torch.bfloat16)).passed


@dataclasses.dataclass
class Output:
    scores: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = (nn.Linear(5, 5) for _ in range(3))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, *, pair, scale, mode, missing):
        y = self.frozen(self.second(self.first(pair["x"][0] * scale)))
        return Output(y, {"best": y.argmax(-1), "mode": mode, "missing": missing, "more": [y.sin()]})


@two
def test_nested_keywords_dataclasses_ties_and_frozen_weights():
    def inputs():
        call = {"missing": None, "mode": "a", "scale": 0.5, "pair": {"x": [torch.randn(3, 5, requires_grad=True)]}}
        return [collections.UserDict(call)]

    verdict = verdict_of(Structured, inputs, data_parallel="ddp")
    assert verdict.passed
    # Three outputs, four gradients and one input gradient, in two stages.
    assert verdict.proof.tensors == 16


@two
def test_training_names_the_first_step_to_diverge():
    steps = itertools.count(1)
    late = altering(lambda y: y.detach() + (1.01 if next(steps) >= 3 else 1) * (y - y.detach()))
    verdict = verdict_of(model(), one_call, steps=4, backend=late)
    assert (verdict.verdict, verdict.step, verdict.findings[0].kind) == ("mismatch", 3, "grad")


@two
def test_a_checkpoint_that_loses_a_weight_is_a_mismatch():
    def corrupting(net, mesh):
        def zero_bias(module, state, prefix, metadata):
            state[f"{prefix}bias"] = state[f"{prefix}bias"] * 0

        net.layer.register_state_dict_post_hook(zero_bias)
        return net

    verdict = verdict_of(model(), one_call, steps=1, parallelize=corrupting)
    assert [finding.label for finding in verdict.findings] == ["saved layer.bias"]


@one
def test_wrong_calls_are_usage_errors(mesh):
    shared = nn.Linear(mlp.WIDTH, 2)
    wrong = {
        "a new module each time": {"build": lambda: shared},
        "not a module": {"build": shared},
        "list of calls": {"inputs": lambda: torch.ones(2, 2)},
        "ac must be one of": {"ac": "some"},
        "matches no module": {"tp_plan": {"nowhere": None}, "mesh": mesh},
        "needs mesh=": {"tp_plan": mlp.TP_PLAN},
        "scalar tensor": {"loss": lambda y: y},
        "unknown backend": {"backend": "inducter"},
    }
    for text, options in wrong.items():
        with pytest.raises(UsageError, match=text):
            verdict_of(**{"build": model()} | options)
