"""The reproducers are made from templates, which no linter reads. So this lints and type-checks what they produce."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from commands import ROOT
from rankwise.diagnose.reproducer import write_script
from rankwise.diagnose.trials import CheckConfig
from rankwise.diagnose.work import CaseSummary
from rankwise.operators.dtensor_programs.generate import generate
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.operators.placing import PARTIAL, REPLICATE
from rankwise.operators.programs import ProgramFault
from rankwise.operators.single.fault import OperatorFault
from rankwise.operators.single.sample import Sample
from rankwise.operators.single.trial import OperatorTrial
from rankwise.operators.training_programs import generate as training
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Proof, Verdict
from rankwise.runner.source import CaseSource

CASE = """
from contextlib import nullcontext as context
from typing import Any

TP_PLAN: dict[str, Any] = {}

def build() -> Any: ...
def inputs() -> Any: ...
def parallelize(model: Any, mesh: Any) -> Any: ...
def shard_inputs(call: Any, mesh: Any) -> Any: ...
def loss(output: Any) -> Any: ...
"""
HOOKS = {"TP_PLAN", "parallelize", "shard_inputs", "loss", "context"}
RECIPES = [
    {"mesh": "dp=2,tp=2"},
    {"mesh": "replicate=2,dp=2", "data_parallel": "fsdp1", "ac": "selective", "dtype": "bfloat16"},
    {"mesh": "dp=2", "data_parallel": "ddp", "compile_scope": "inner", "steps": 2},
    {"mesh": "dp=2", "reference": "joined", "compile_scope": "model", "ac": "none"},
    {"mesh": "dp=1", "eval": True},
]
PROOFS = [
    Proof(),
    Proof(weighted_losses=True, moved_weights=True),
    Proof(by_case=("sharded", "checkpointed", "compiled")),
]
KINDS = ("output", "loss", "grad", "input grad", "buffer", "weight", "saved")
# Scripts are short and unannotated, so only the checks for mistakes apply, not those of style.
RUFF = [
    "ruff",
    "check",
    "--isolated",
    "--no-cache",
    "--output-format=concise",
    "--select=F,B,PLE",
    "--ignore=F401,B905",
]
HEADER = "# mypy: allow-untyped-defs, allow-untyped-calls\n"
# A random program may compute a value and not use it. Its script carries helpers with their own imports, and without
# their `type: ignore` comments.
PROGRAM_HEADER = '# ruff: noqa: F811, F841\n# mypy: disable-error-code="misc,operator,return-value"\n'


def finding(kind, reason=Reason.VALUES):
    return Finding(TensorKind(kind), "w", (0,), reason, error=1.0, allowed=1e-5, noise=0.0)


def scripts_of_explain(case):
    """Every kind of failure under every recipe. The other inputs of the template take turns."""
    failures = [Verdict(kind, "compiled") for kind in ("error", "uncompiled", "recompile", "hang")]
    failures.append(Verdict("nondeterministic", "reference", findings=(finding("output"),)))
    for stage, kind in itertools.product(("parallel", "compiled"), KINDS):
        failures.append(Verdict("mismatch", stage, call=1, findings=(finding(kind),)))
    for number, (failure, options) in enumerate(itertools.product(failures, RECIPES)):
        recipe = Recipe.of(**options)
        backend = ("gloo", "nccl")[number % 4 == 0]
        proof = PROOFS[number % 3] if recipe.shape.world_size > 1 else Proof()
        verdict = replace(failure, proof=proof, recipe=recipe.as_json(), ranks_backend=backend)
        summary = CaseSummary(HOOKS if number % 2 else set(), ["blocks.0"] if number % 7 else [])
        yield write_script(CheckConfig(CaseSource(str(case), calls=(1,) * (number % 2)), recipe), verdict, summary)


def scripts_of_operators():
    sample = Sample.of("torch.cumsum", (torch.ones(2, 2, requires_grad=True), 0), {})
    trials = [
        [OperatorTrial((sample,), (("Shard(0)",),))],
        [OperatorTrial((sample,), ((REPLICATE,),)), OperatorTrial((sample, sample), ((PARTIAL,),), gradient_dim=0)],
        [OperatorTrial((Sample.of("torch.roll", (torch.ones(2), 2), {}).with_integers_as_inputs(),), ((REPLICATE,),))],
        [OperatorTrial((replace(sample, randomness_off=True),), ((REPLICATE,),))],
    ]
    outcomes = [
        Outcome("crash"),
        Outcome("mismatch", where="forward", findings=(finding("buffer"),), random_outputs=(0,)),
        Outcome("mismatch", where="backward", in_backward=True, findings=(finding("input grad", Reason.LOCAL_SHAPE),)),
    ]
    for own, outcome, backend in itertools.product(trials, outcomes, (None, "aot_eager")):
        options = OpsOptions(MeshShape.parse("tp=2"), 1, backend)
        outcome = replace(outcome, stage="compiled" if backend else "parallel")
        yield OperatorFault(options, own[-1], outcome, tuple(own[:-1]), operator="cumsum").script(
            "nccl" if backend else "gloo"
        )


def scripts_of_programs():
    outcomes = [Outcome("crash"), Outcome("error", "compiled", message=COLLECTIVES_DIFFER), Outcome("hang", "compiled")]
    options = OpsOptions(MeshShape.parse("tp=2"), 1, "aot_eager")
    for number in range(24):
        backend = "gloo" if number % 2 else "nccl"
        program = generate(0, number, (2,))
        yield PROGRAM_HEADER + ProgramFault(options, program, outcomes[number % 3]).script(backend)


def scripts_of_training():
    """Enough for every value of every feature. Their modules are too loosely typed for mypy."""
    options = OpsOptions(MeshShape.parse("tp=4"), 1, "aot_eager")
    programs = (training.generate(0, number, (4,)) for number in range(2000))
    for program in {label: each for each in programs for label in each.labels}.values():
        script = ProgramFault(options, program, Outcome("crash", "compiled")).script("gloo")
        yield f"# ruff: noqa: F811, B007\n# mypy: ignore-errors\n{script}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    case = tmp_path_factory.mktemp("case") / "case.py"
    case.write_text(CASE)
    folder = tmp_path_factory.mktemp("scripts")
    scripts = {
        "explain": scripts_of_explain(case),
        "operator": scripts_of_operators(),
        "program": scripts_of_programs(),
        "training": scripts_of_training(),
    }
    for name, texts in scripts.items():
        for number, text in enumerate(texts):
            (folder / f"{name}_{number}.py").write_text(HEADER + text)
    # It shows that each tool does find a mistake in such a file.
    (folder / "planted.py").write_text(f"{HEADER}import torch\n\ndef run():\n    torch.ones(unknown).summ()\n")
    return folder


@pytest.mark.parametrize(("tool", "sign"), [(RUFF, "F821"), (["mypy"], "attr-defined")], ids=["ruff", "mypy"])
def test_no_reproducer_has_a_mistake_that_a_tool_can_see(folder, tool, sign):
    done = subprocess.run([sys.executable, "-m", *tool, folder], cwd=ROOT, capture_output=True, text=True)
    complaints = [line for line in done.stdout.splitlines() if ".py:" in line]
    planted = [line for line in complaints if "planted.py" in line]
    assert any(sign in line for line in planted), done.stdout + done.stderr
    assert [line for line in complaints if line not in planted] == []
