"""Wrong models that agree with eager in all that is usually compared, each beside its healthy neighbour."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise import UsageError
from rankwise.models import mlp
from rankwise.parity.wording import Message, Note
from small_models import model, one, two, verdict_of
from wording import says


def labels(verdict):
    return [finding.label for finding in verdict.findings]


def if_compiled(wrong, right):
    return wrong if torch.compiler.is_compiling() else right


class Writes(nn.Linear):
    def __init__(self, factors):
        super().__init__(4, 4)
        self.total, self.factors = nn.Parameter(torch.zeros(4), requires_grad=False), factors

    def forward(self, x, cache):
        y = super().forward(x)
        for target, value, (wrong, right) in zip((cache, self.total), (y, self.bias), self.factors, strict=True):
            if factor := if_compiled(wrong, right):
                target.add_(value.detach() * factor)
        return y


def with_cache():
    return [(torch.randn(rows, 4), torch.zeros(rows, 4)) for rows in (3, 5)]


@two
@pytest.mark.parametrize(
    ("cache", "total", "wrong"),
    [
        ((1, 1), (1, 1), []),
        ((0, 1), (1, 1), ["written input [1]"]),
        ((1, 0), (0, 0), ["written input [1]"]),
        ((1, 1), (1.01, 1), ["written parameter total"]),
        ((0, 0), (1, 0), ["written parameter total"]),
    ],
    ids=["healthy", "a write is lost", "a write is added", "a parameter is off", "a parameter is written"],
)
def test_what_forward_writes_is_compared(cache, total, wrong):
    assert labels(verdict_of(lambda: Writes([cache, total]), with_cache, data_parallel="ddp")) == wrong


@two
@pytest.mark.parametrize("data_parallel", ["fsdp2", "fsdp1"])
def test_fsdp_passes_a_written_input_on_and_loses_a_write_to_a_parameter(data_parallel):
    assert verdict_of(lambda: Writes([(1, 1), (0, 0)]), with_cache, data_parallel=data_parallel).passed
    if data_parallel == "fsdp2":  # FSDP1 refuses the write.
        lost = verdict_of(lambda: Writes([(0, 0), (1, 1)]), with_cache, data_parallel=data_parallel)
        assert (lost.stage, labels(lost)) == ("parallel", ["written parameter total"]), lost


@one
@pytest.mark.parametrize("fill", [1e9, 3e4, torch.finfo(torch.float32).max])
def test_a_large_fill_hides_nothing(fill):
    def costs(error):
        return model(lambda layer, x: (layer(x), (x.detach() * if_compiled(error, 1)).masked_fill(x > -1, fill)))

    assert verdict_of(costs(1)).passed
    assert labels(verdict_of(costs(1.01))) == ["output [1]"]


@one
@pytest.mark.parametrize(("threshold", "calls"), [(0.1, 1), (1 / 3, 2)])
def test_a_fault_at_a_threshold_is_not_taken_for_rounding(threshold, calls):
    class Kept(nn.Linear):
        def forward(self, x, weights):
            return super().forward(x) * weights * if_compiled(weights > threshold, weights >= threshold)

    def inputs():
        return [(torch.randn(rows, 4), torch.tensor([threshold, 4, 5, 6])) for rows in (12, 20)[:calls]]

    verdict = verdict_of(lambda: Kept(4, 4), inputs)
    assert (verdict.verdict, verdict.call) == ("mismatch", calls)


@two
def test_a_case_that_shards_and_compiles_runs_as_written():
    def parallelize(model, mesh):
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

    as_written, asked = (verdict_of(mlp.build, parallelize=parallelize, ac=ac) for ac in (None, "full"))
    assert (as_written.passed, as_written.proof.recomputed, says(as_written, Note.AS_WRITTEN)) == (True, False, True)
    assert (asked.passed, asked.proof.recomputed, says(asked, Note.AS_WRITTEN)) == (True, True, False)


@one
@pytest.mark.parametrize("evaluates", [False, True])
def test_modules_that_never_ran_are_named(evaluates):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = nn.MultiheadAttention(mlp.WIDTH, 2)
            self.vision = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))

        def forward(self, x):
            return self.text(x, x, x)[0]

    verdict = verdict_of(Towers, eval=evaluates, dynamic="off")
    assert (verdict.proof.never_ran, "never ran, and so not checked: vision" in str(verdict)) == (("vision",), True)


class Counts(nn.Linear):
    def __init__(self, most):
        super().__init__(4, 4)
        self.most, self.seen = most, ""

    def forward(self, x):
        self.seen = (self.seen + "x")[: self.most]
        return super().forward(x)


@one
@pytest.mark.parametrize(("most", "kind"), [(0, "pass"), (1, "pass"), (9, "recompile")])
def test_a_block_that_compiles_again_for_equal_shapes_is_named(most, kind):
    verdict = verdict_of(lambda: Counts(most), lambda: list(torch.randn(3, 2, 4)))
    assert (verdict.verdict, says(verdict, Message.RECOMPILED_ALIKE), ".seen" in str(verdict)) == (
        kind,
        most > 0,
        most > 0,
    )


@one
def test_the_check_on_moved_weights_needs_its_evidence_too():
    def build():
        made = model(lambda layer, x: layer(layer(x)))()
        nn.init.zeros_(made.layer.weight)
        nn.init.zeros_(made.layer.bias)
        return made

    def parallelize(made, mesh):
        if made.layer.weight.any():
            made.forward = torch.compiler.disable(made.forward)
        return made

    verdict = verdict_of(build, parallelize=parallelize)
    assert (verdict.verdict, verdict.proof.moved_weights) == ("uncompiled", True)


@two
def test_a_collective_that_the_backend_lacks_is_no_fault_of_the_model():
    def summed(layer, x):
        dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
        return layer(x)

    with pytest.raises(UsageError, match="the ranks' backend lacks a collective"):
        verdict_of(model(summed))


@pytest.mark.parametrize(("name", "degree"), [("llama", 4), ("bert", 3)])
def test_a_mesh_that_does_not_divide_the_heads_is_refused(command, name, degree):
    status, text = command("", "check", f"builtin:{name}", f"--mesh=tp={degree}", "--backend=eager")
    assert (status, f"tp={degree} does not divide the model's" in text) == (2, True), text
