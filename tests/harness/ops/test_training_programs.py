"""Random training programs: what is drawn, how it is reduced, and that each of their checks can fail."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from commands import with_json
from in_this_rank import completed, runner_of
from programs import reduced, run_script
from rankwise.operators.engine.searches import run_each
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.operators.programs import ProgramFault
from rankwise.operators.training_programs.features import FEATURES, STEP_KINDS
from rankwise.operators.training_programs.generate import generate
from rankwise.operators.training_programs.program import AxisSizes, TrainingProgram, TrainingStep
from rankwise.records.mesh import MeshShape

OPTIONS = OpsOptions(MeshShape.parse("tp=2"), 1, "eager", programs=1, family="training")


def program_of(*kinds, **features):
    return TrainingProgram(tuple(features.items()), AxisSizes(1, 2, 1), tuple(map(TrainingStep, kinds or ["ordinary"])))


def test_programs_are_legal_and_reach_every_feature_and_step():
    programs = [generate(0, number, (4,)) for number in range(3000)]
    assert programs[:5] == [generate(0, number, (2, 2)) for number in range(5)]
    assert all(program.is_legal and program.world_size == 4 for program in programs)
    drawn = {pair for program in programs for pair in program.chosen.items()}
    assert drawn == {(feature, value.name) for feature, values in FEATURES.items() for value in values}
    assert {step.kind for program in programs for step in program.steps} == {kind.name for kind in STEP_KINDS}


def test_a_reduction_keeps_only_what_the_failure_needs():
    def outcome_of(program):
        assert program.is_legal
        kinds = [step.kind for step in program.steps]
        if "two-forwards" in kinds and {"units=nested", "recompute=around"} <= set(program.labels):
            return Outcome("error", message="ValueError: this", call=kinds.index("two-forwards") + 1)
        return Outcome("pass")

    features = {
        "container": "dict",
        "units": "nested",
        "precision": "blocks",
        "recompute": "around",
        "update": "clipped",
    }
    program = program_of("reloaded", "two-forwards", "accumulated", **features)
    assert reduced(program, outcome_of) == program_of("two-forwards", units="nested", recompute="around")


def after(patch, owner, name, more):
    original = getattr(owner, name)

    def both(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        more(self)
        return result

    patch.setattr(owner, name, both)


def sharded(optimizer):
    return [each for each in optimizer.param_groups[0]["params"] if isinstance(each, DTensor)]


def sum_in_place_of_mean(patch):
    after(patch, FSDPModule, "set_requires_gradient_sync", lambda unit: unit.set_gradient_divide_factor(1.0))


def sync_stays_on(patch):
    patch.setattr(FSDPModule, "set_requires_gradient_sync", lambda *args, **kwargs: None)


def one_shard_steps_further(patch):
    after(patch, torch.optim.SGD, "step", lambda own: [each.data.to_local().mul_(1.001) for each in sharded(own)[:1]])


def gradient_is_gathered(patch):
    def gather(_):
        for each in sharded(optimizers[-1]):
            each.grad = each.grad.redistribute(placements=[Replicate()])

    optimizers = []
    after(patch, torch.optim.SGD, "__init__", optimizers.append)
    after(patch, torch.Tensor, "backward", gather)


def one_rank_sends_more(patch):
    after(
        patch, torch.optim.SGD, "step", lambda own: sharded(own) and dist.get_rank() and dist.all_reduce(torch.ones(1))
    )


def compiler_scales(patch):
    def careless(graph, inputs):
        return lambda *args: [each * 1.001 for each in graph(*args)]

    patch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "eager", careless)


# A fault in torch, a program that meets it, and what it must give.
FAULTS = [
    (sum_in_place_of_mean, program_of("not-synchronised"), "mismatch in the parallel stage: wrong gradient"),
    (sync_stays_on, program_of("not-synchronised"), "a collective is issued for a reduction that is switched off"),
    (one_shard_steps_further, program_of(), "mismatch in the parallel stage: wrong update"),
    (gradient_is_gathered, program_of("two-forwards"), "a gradient is not placed like its parameter"),
    (one_rank_sends_more, program_of(), COLLECTIVES_DIFFER),
    (compiler_scales, program_of(compile="blocks"), "mismatch in the compiled stage: wrong output"),
]


@pytest.mark.ranks(2)
def test_each_kind_of_fault_is_seen(request):
    runner = runner_of(request, OPTIONS)
    for plant, program, words in FAULTS:
        assert completed(run_each([program], runner), runner)[0].kind == "pass"
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            (outcome,) = completed(run_each([program], runner), runner)
        assert words in ProgramFault(OPTIONS, program, outcome).signature


def test_the_script_of_a_healthy_program_passes(tmp_path):
    program = program_of("not-synchronised", "resumed", container="dataclass", precision="parameters")
    outcome = Outcome("error", message="AssertionError: a collective is issued")
    done = run_script(tmp_path, ProgramFault(OPTIONS, program, outcome).script("gloo"))
    assert done.returncode == 0, done.stderr


@pytest.mark.periodic
def test_the_command_reduces_a_failure_and_its_script_fails(tmp_path):
    done, result = with_json(tmp_path, "ops", "--programs=60", "--family=training", "--ranks-backend=gloo")
    found = result["operators"]["training"]
    assert (found["trials"], "--family training" in found["flags"], done.returncode) == (60, True, 1), done.stdout
    fault = found["faults"][0]
    assert (len(fault["steps"]) <= 4, bool(fault["known_bug"])) == (True, True), done.stdout
    assert run_script(tmp_path, fault["script"]).returncode != 0
