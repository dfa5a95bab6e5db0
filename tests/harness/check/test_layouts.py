"""Plain slices, axes that share a batch, and experts: healthy cases pass, and each kind of mistake is caught."""

import json
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather, reduce_scatter

from commands import ROOT
from rankwise import ParityError, UsageError, assert_parity
from rankwise.models import context, experts, slices

periodic = pytest.mark.periodic
QUICK = {"backend": "eager", "ac": "none", "dynamic": "off"}
needs_2_12 = pytest.mark.skipif(torch.__version__ < "2.12", reason="FSDP2 has one mesh for all parameters in 2.11")


def verdict_of(mesh, build, inputs, parallelize, **options):
    try:
        return assert_parity(build, lambda: inputs()[:1], mesh=mesh, parallelize=parallelize, **QUICK | options)
    except ParityError as error:
        return error.verdict


def sliced(mesh, then, **options):
    def parallelize(model, own_mesh):
        slices.parallelize(model, own_mesh)
        with torch.no_grad():
            then(model.blocks[0], own_mesh["tp"].get_local_rank())
        return model

    return verdict_of(mesh, lambda: slices.SlicedModel(1), slices.inputs, parallelize, **options)


@pytest.mark.ranks(tp=3)
def test_padded_and_fused_slices_are_judged_under_their_own_names(mesh):
    healthy = sliced(mesh, lambda block, rank: None, steps=2)
    assert (healthy.verdict, healthy.proof.tp_parameters) == ("pass", 3), str(healthy)
    assert "3 parameters are plain slices on tp" in str(healthy)
    assert "no checkpoint was saved and loaded" in str(healthy)

    wrong = sliced(mesh, lambda block, rank: rank == 1 and block.down.weight.register_hook(lambda each: each * 1.01))
    assert [(each.label, each.ranks) for each in wrong.findings] == [("grad blocks.0.down.weight", (1,))], str(wrong)

    unequal = sliced(mesh, lambda block, rank: block.norm.weight.add_(rank))
    assert (unequal.verdict, "replicas start from different values" in unequal.message) == ("mismatch", True)

    with pytest.raises(UsageError, match=r"cannot tell which elements .* blocks\.0\.down\.weight holds"):
        sliced(mesh, lambda block, rank: block.down.weight.mul_(0.5))


class SharedKeys(nn.Module):
    """Under TP, one fused weight has a rank's half of the queries, and the key that both ranks use."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(1, 6))

    def forward(self, x):
        if not hasattr(self, "fused"):
            return (x @ self.query.t()) * (x @ self.key.t())
        queries, key = (x @ self.fused.t()).split([2, 1], 1)
        return torch.distributed.tensor.DTensor.from_local(queries * key, self.tp, [torch.distributed.tensor.Shard(1)])


@pytest.mark.ranks(tp=2)
@pytest.mark.parametrize("sums_the_key", [True, False])
def test_a_new_parameter_with_a_part_that_all_ranks_hold(mesh, sums_the_key):
    def sum_the_key(parameter):
        dist.all_reduce(parameter.grad[2:])

    def parallelize(model, own_mesh):
        model.tp = own_mesh["tp"]
        model.fused = nn.Parameter(torch.cat([model.query.chunk(2)[dist.get_rank()], model.key]).detach())
        del model.query, model.key
        if sums_the_key:
            model.fused.register_post_accumulate_grad_hook(sum_the_key)
        return model

    verdict = verdict_of(mesh, SharedKeys, lambda: [torch.randn(5, 6)], parallelize)
    assert (verdict.passed, [each.label for each in verdict.findings]) == (
        sums_the_key,
        ["grad key"] * (not sums_the_key),
    )


class ListOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 6)
        self.moe = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
        self.ep = None

    def forward(self, x):
        return self.mixed(self.router(x))

    @torch.compiler.disable
    def mixed(self, x):
        tokens = torch.cat(all_gather(x, self.ep)) if self.ep else x
        total = sum(expert(tokens).tanh() for expert in self.moe)
        return reduce_scatter(torch.empty_like(x), total.chunk(2), group=self.ep) if self.ep else total


@needs_2_12
@pytest.mark.ranks(ep=2)
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("mistake", ["", "both take the first two"])
def test_renumbered_experts_are_held_against_all_ranks_batches(mesh, mistake):
    def parallelize(model, own_mesh):
        first = 0 if mistake else 2 * own_mesh["ep"].get_local_rank()
        model.moe, model.ep = nn.Sequential(*list(model.moe)[first : first + 2]), own_mesh["ep"].get_group()
        return model

    verdict = verdict_of(mesh, ListOfExperts, lambda: [torch.randn(5, 6)], parallelize)
    assert verdict.verdict == ("mismatch" if mistake else "pass"), str(verdict)


@pytest.mark.ranks(cp=2)
def test_an_axis_that_the_case_does_not_use_is_no_pass(mesh):
    verdict = verdict_of(mesh, context.build, context.inputs, lambda model, own_mesh: model)
    assert (verdict.verdict, verdict.message.endswith("on the cp axis")) == ("error", True), str(verdict)


@pytest.mark.ranks(dp=2)
def test_a_sum_over_the_ranks_points_to_the_joined_reference(mesh):
    def sum_by_hand(model, own_mesh):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
        return model

    case = mesh, lambda: nn.Linear(4, 4), lambda: [torch.randn(3, 4)], sum_by_hand
    options = {"data_parallel": "none", "loss": lambda output: output.square().sum()}
    assert "with --reference joined" in verdict_of(*case, **options).message


@periodic
@needs_2_12
@pytest.mark.ranks(dp=2, ep=2)
def test_experts_train(mesh):
    assert verdict_of(mesh, experts.build, experts.inputs, experts.parallelize, steps=2, dtype="bfloat16").passed


@periodic
@needs_2_12
@pytest.mark.parametrize(
    ("case", "mesh"), [("slices", "dp=64,tp=2"), ("context", "dp=64,cp=4"), ("experts", "dp=16,ep=4")]
)
def test_each_layout_can_be_simulated_and_swept(command, case, mesh):
    status, text = command(
        "", "sweep", f"builtin:{case}", "--simulate", "--mesh", mesh, "--backend=aot_eager", "--steps=1"
    )
    assert (status, "1 of 1 cells passed" in text) == (0, True), text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("builtin:mlp --mesh=dp=2,pp=2", "`rankwise audit` checks a script that has one"),
        ("builtin:mlp --mesh=dp_shard=2", "call it dp"),
        ("builtin:experts --mesh=ep=2 --data-parallel=ddp", "ddp cannot leave out the experts of an ep axis"),
    ],
)
def test_refusals(command, flags, words):
    status, text = command("", "check", *flags.split())
    assert (status, words in text) == (2, True), text


@periodic
@pytest.mark.skipif(torch.__version__ < "2.16", reason="torchtitan 0.4.0 does not import on an earlier torch")
def test_torchtitans_llama(python_with, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "harness"))
    flags = [
        "--mesh=dp=2,tp=2",
        "--backend=aot_eager",
        "--ac=none",
        "--dynamic=off",
        "--ranks-backend=gloo",
        "--json=out.json",
    ]
    command = [python_with("torchtitan==0.4.0"), "-m", "rankwise", "check", ROOT / "examples" / "torchtitan_llama.py"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["proof"]["tp_parameters"] >= 10
