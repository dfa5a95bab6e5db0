"""`rankwise ops --programs`: what it draws, how it reduces, and that each of its checks can fail."""

import random
from dataclasses import replace

import pytest

from commands import assert_refused, rankwise, with_json
from programs import outcomes_of, reduced, run_script
from rankwise.operators.dtensor_programs.generate import filled, generate
from rankwise.operators.dtensor_programs.program import TENSORS, CallSizes, Program
from rankwise.operators.dtensor_programs.steps import FAMILIES, PLAIN_RETURN, RETURNS, ProgramStep
from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.operators.placing import COLUMNS, PARTIAL, REPLICATE, ROWS
from rankwise.operators.programs import ProgramFault, Programs
from rankwise.records.mesh import MeshShape
from rankwise.revisions.overlay import isolated_environment, make_overlay

periodic = pytest.mark.periodic
STEPS = {step.name: step for family in FAMILIES for step in family}
OPTIONS = OpsOptions(MeshShape.parse("tp=2"), 1, "eager", programs=1)
COMPILING = "torch.compiler.is_compiling()"
ON_RANK_1 = "torch.distributed.get_rank() == 1"


def call(rows=6, axes=1, **placed):
    return CallSizes(rows, 4 * axes, tuple((placed.get(name, REPLICATE),) * axes for name in TENSORS))


def program_of(code, plain="pass", before=(), calls=None):
    steps = (*before, ProgramStep("planted", code, plain))
    return Program((2,), steps, PLAIN_RETURN, calls or (call(x=ROWS),), dynamic=False)


def test_a_program_depends_on_its_seed_and_number_alone():
    assert generate(3, 7, (2,)) == generate(3, 7, (2,))
    assert len({generate(seed, number, (2,)) for seed in range(10) for number in range(10)}) == 100


def test_programs_reach_every_step_and_setting():
    programs = [generate(0, number, (2, 2)) for number in range(1500)]
    assert {step.name for program in programs for step in program.steps} == STEPS.keys()
    assert {program.ending.name for program in programs} == {step.name for step in (*RETURNS, PLAIN_RETURN)}
    assert len({(program.dynamic, program.compiled_autograd) for program in programs}) == 6
    assert {program.calls[0].rows for program in programs} >= {1, 4, 5}
    for index, name in enumerate(TENSORS):
        changes = any(len({each.placements[index] for each in program.calls}) > 1 for program in programs)
        assert changes == (name in ("x", "y", "gradient"))
    for program in programs:
        compile(f"{program.source}\n{program.plain_source}", "program", "exec")


def test_a_reduction_keeps_only_what_the_failure_needs():
    def outcome_of(program):
        """It takes two steps, and a Partial after a first call without one."""
        is_partial = [each.placements[0] == (PARTIAL,) for each in program.calls]
        later = [number for number, partial in enumerate(is_partial, 1) if partial and not is_partial[0]]
        names = {step.name for step in program.steps}
        if later and {"tanh", "add"} <= names:
            return Outcome("error", "compiled", message="ValueError: this", call=later[0])
        return Outcome("pass") if "add" in names else Outcome("error", "compiled", message="KeyError: other", call=1)

    steps = (STEPS["mul"], replace(STEPS["tanh"], checkpointed=True), STEPS["silu"], STEPS["add"])
    calls = (call(5, y=ROWS), call(7, w=COLUMNS), call(7, x=PARTIAL, gradient=ROWS), call(9))
    program = Program((2,), steps, RETURNS[0], calls, dynamic=True, compiled_autograd=True)
    assert reduced(program, outcome_of) == Program(
        (2,), (STEPS["tanh"], STEPS["add"]), PLAIN_RETURN, (call(8), call(8, x=PARTIAL)), False
    )


LIKE_X = "x.device_mesh, x.placements, shape=x.shape, stride=x.stride()"
# Each fault, and the verdict, stage and symptom that it must get.
FAULTS = {
    "x = x + 0": ("pass", "compiled", ""),
    "x = x * 1.001": ("mismatch", "parallel", "wrong output"),
    f"x = x * (1.001 if {COMPILING} else 1)": ("mismatch", "compiled", "wrong output"),
    f"x = x.detach() if {COMPILING} else x": ("mismatch", "compiled", "wrong gradient"),
    f"x = x + (w.sum() - w.sum().detach()) * {COMPILING}": ("mismatch", "compiled", "wrong gradient"),
    f"z.add_(int({COMPILING}))": ("mismatch", "compiled", "wrong changed input"),
    f"x = x.unsqueeze(0) if {COMPILING} else x": ("mismatch", "compiled", "wrong global shape of the output"),
    f"x = x.float() if {COMPILING} else x": ("mismatch", "compiled", "wrong dtype of the output"),
    f"x = DTensor.from_local(x.detach().to_local()[1:], {LIKE_X})": ("mismatch", "parallel", "wrong local shape"),
    f"z.to_local().add_(int({ON_RANK_1}))": ("mismatch", "parallel", "wrong changed input"),
    f"if {COMPILING} and {ON_RANK_1}: z.add_(x.detach().sum() * 0)": ("error", "compiled", COLLECTIVES_DIFFER),
    f"funcol.all_reduce(torch.ones(2 + ({ON_RANK_1})), 'sum', tp)": ("error", "parallel", COLLECTIVES_DIFFER),
    f"x = (x.view(7) if {ON_RANK_1} else x).softmax(0)": ("error", "parallel", "RuntimeError"),
    f"if {ON_RANK_1}: torch.linalg.householder_product(x, y[0])": ("error", "parallel", ""),
    f"if {ON_RANK_1}: __import__('os').abort()": ("crash", "parallel", "died of SIGABRT"),
    "for _ in range(1): torch._dynamo.graph_break()": ("unsupported", "compiled", "a call executed no graph"),
}


@pytest.fixture(scope="module")
def outcomes(gloo_pool):
    return dict(zip(FAULTS, outcomes_of(gloo_pool, OPTIONS, list(map(program_of, FAULTS))), strict=True))


def test_each_kind_of_fault_is_seen_in_its_stage(outcomes):
    for code, (kind, stage, symptom) in FAULTS.items():
        outcome = outcomes[code]
        assert (outcome.kind, outcome.stage, symptom in outcome.symptom) == (kind, stage, True), (code, outcome)


@periodic
@pytest.mark.parametrize("code", [code for code, (kind, _, _) in FAULTS.items() if kind != "unsupported"])
def test_a_script_fails_only_with_its_fault(tmp_path, outcomes, code):
    done = run_script(tmp_path, ProgramFault(OPTIONS, program_of(code), outcomes[code]).script("gloo"))
    kind, _, symptom = FAULTS[code]
    words = {"mismatch": "AssertionError: ('", "crash": "SIGABRT"}.get(kind, "")
    assert (done.returncode != 0) == (kind != "pass"), done.stderr
    assert ("rank 1 issues" if symptom == COLLECTIVES_DIFFER else words) in done.stderr


def test_a_gradient_of_the_size_of_rounding_errors_may_be_scaled_and_a_small_one_may_not(gloo_pool):
    programs = [program_of(f"x = x + y * 0.875 * {size}", f"x = x + y * {size}") for size in ("1e-17", "1e-7")]
    assert [outcome.kind for outcome in outcomes_of(gloo_pool, OPTIONS, programs)] == ["pass", "mismatch"]


def test_failures_of_one_cause_are_reduced_and_grouped(gloo_pool):
    code = f"x = x * (2 if {COMPILING} and x.shape[0] % 2 else 1)"
    calls = (call(6, y=ROWS), call(5, x=ROWS))
    programs = [program_of(code, before=[STEPS[name]], calls=calls) for name in ("tanh", "add")]
    report = Campaign(gloo_pool, Programs([*programs, program_of("pass")], OPTIONS)).report()
    (fault,) = report.faults
    assert (report.verdict, report.counts) == ("mismatch", {"mismatch": 2, "pass": 1})
    assert (fault.trials, fault.is_repeatable, fault.trial) == (2, True, program_of(code, calls=(call(5),)))
    assert fault.signature == "mismatch in the compiled stage: wrong output from planted with uneven sizes"


@periodic
def test_a_hang_costs_one_program_and_a_slow_one_gets_a_second_try(gloo_pool):
    slow, stuck = (program_of(f"if {ON_RANK_1} and x.shape[0] == 6: __import__('time').sleep({s})") for s in (12, 999))
    outcomes = outcomes_of(gloo_pool, replace(OPTIONS, timeout=10), [stuck, slow, program_of("x = x * 3")])
    assert [outcome.is_fault and outcome.kind for outcome in outcomes] == ["hang", False, "mismatch"]


@periodic
@pytest.mark.parametrize("mesh", ["tp=2", "dp=2,tp=2"])
def test_every_step_computes_what_its_plain_text_does(gloo_pool, mesh):
    options = replace(OPTIONS, mesh=MeshShape.parse(mesh))
    sizes = tuple(size for _, size in options.mesh.axes)
    steps = [filled(step, sizes, random.Random(0)) for step in (*STEPS.values(), *RETURNS)]
    calls = (call(8, len(sizes), x=ROWS),)
    programs = [
        Program(sizes, (), step, calls) if "return" in step.name else Program(sizes, (step,), PLAIN_RETURN, calls)
        for step in steps
        if step.least_axes <= len(sizes)
    ]
    outcomes = outcomes_of(gloo_pool, options, programs)
    assert {p.labels[0]: o for p, o in zip(programs, outcomes, strict=True) if o.stage != "compiled"} == {}


# What is added to the end of a file of torch, and the symptom that it must give.
REGRESSIONS = {
    "the guard of a spec compares only the mesh": (
        "torch/_dynamo/guards.py",
        "def check_dtensor_spec(value, metadata):\n    return value.mesh == metadata.mesh",
        "with a Partial, a change of placement",
    ),
    "a gradient is relabelled and not redistributed": (
        "torch/distributed/tensor/_api.py",
        "DTensor.__coerce_same_metadata_as_tangent__ = lambda self, spec, expected_type=None: DTensor.from_local(\n"
        "    self.to_local(), self.device_mesh, spec[0], shape=self.shape, stride=self.stride())",
        "wrong gradient from any program",
    ),
}


@periodic
@pytest.mark.parametrize("regression", REGRESSIONS)
def test_a_regression_in_torch_gets_a_script_that_passes_without_it(tmp_path, regression):
    file, text, symptom = REGRESSIONS[regression]
    make_overlay(tmp_path / "overlay", [file])
    with (tmp_path / "overlay" / file).open("a") as source:
        source.write(f"\n{text}\n")
    planted = isolated_environment(tmp_path / "caches", tmp_path / "overlay")
    done, result = with_json(tmp_path, "ops", "--programs=6", "--ranks-backend=gloo", env=planted)
    found = result["operators"]["programs"]
    assert (done.returncode, found["verdict"], found["trials"]) == (1, "mismatch", 6), done.stdout
    faults = [fault for fault in found["faults"] if fault["verdict"] == "mismatch" and symptom in fault["signature"]]
    assert faults, done.stdout
    assert "is wrong" in run_script(tmp_path, faults[0]["script"], env=planted).stderr
    assert run_script(tmp_path, faults[0]["script"]).returncode == 0


@pytest.mark.parametrize("count", ["0", "many", "100001"])
def test_a_bad_count_is_refused(count):
    done = rankwise("ops", f"--programs={count}")
    assert (done.returncode, "Invalid value for '--programs'" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--programs=2", "cumsum", "--samples=3"], "does not go with NAME or --samples"),
        (["--programs=2", "--family=other"], "--family is dtensor or training"),
        (["--family=training"], "needs --programs N"),
        pytest.param(["--programs=2", "--backend=nothing"], "no compile backend 'nothing'", marks=periodic),
    ],
)
def test_bad_input_is_refused(arguments, words):
    assert_refused(rankwise("ops", *arguments), words)
