"""`check` passes no fault that the case's own batches or starting weights could hide."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from commands import rankwise
from rankwise.parity.wording import Message, Note
from small_models import verdict_of
from wording import says

HAND_REDUCED = str(Path(__file__).with_name("hand_reduced.py"))
BY_HAND = ["--data-parallel=none", "--backend=eager", "--ac=none", "--dynamic=off"]
periodic = pytest.mark.periodic


@pytest.mark.parametrize(
    "mistake",
    [
        "none",
        "zero-init",
        "seeded-inputs",
        "first-not-reduced,seeded-inputs",
        "first-not-reduced,zero-init",
        pytest.param("first-not-reduced,zero-init,seeded-inputs", marks=periodic),
    ],
)
def test_a_reduction_by_hand_gets_its_verdict(command, tmp_path, mistake):
    status, text = command(mistake, "check", HAND_REDUCED, *BY_HAND, "--json", tmp_path / "verdict.json")
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    is_wrong = "first-not-reduced" in mistake
    assert (status, verdict["verdict"]) == ((1, "mismatch") if is_wrong else (0, "pass")), text
    assert (("grad", "0.weight") in [(each["kind"], each["name"]) for each in verdict["findings"]]) == is_wrong
    assert verdict["proof"]["weighted_losses"] == says(verdict, Note.WEIGHTED_LOSSES) == ("seeded-inputs" in mistake)
    moved = Note.WEIGHTS_MOVED if is_wrong else Note.ALSO_ON_MOVED_WEIGHTS
    assert verdict["proof"]["moved_weights"] == says(verdict, moved) == ("zero-init" in mistake)


@periodic
@pytest.mark.parametrize("flags", ["--reference=joined", "--dtype=bfloat16", "--steps=1", "--mesh=dp=3"])
def test_one_batch_and_zeros_hide_nothing_under_other_recipes(command, flags):
    for mistake, status in (("none", 0), ("first-not-reduced", 1)):
        seen, text = command(f"{mistake},zero-init,seeded-inputs", "check", HAND_REDUCED, *BY_HAND, flags)
        assert seen == status, text


@periodic
def test_explain_follows_a_fault_to_weighted_losses_and_moved_weights(tmp_path):
    environment = os.environ | {"MISTAKE": "first-not-reduced,zero-init,seeded-inputs"}
    files = ["--repro", tmp_path / "repro.py", "--json", tmp_path / "out.json"]
    done = rankwise("explain", HAND_REDUCED, *BY_HAND, *files, env=environment)
    assert json.loads((tmp_path / "out.json").read_text())["location"]["module"] == "0", done.stdout
    for mistake, status in ((environment["MISTAKE"], 1), ("zero-init,seeded-inputs", 0)):
        script = subprocess.run([sys.executable, tmp_path / "repro.py"], env=environment | {"MISTAKE": mistake})
        assert script.returncode == status


def zero_head():
    """Behind a softmax, one constant in place of the zeros would leave the gradients zero."""
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 4), nn.LogSoftmax(-1))
    nn.init.zeros_(model[1].weight)
    return model


def same_tokens():
    return [torch.arange(6)]


@pytest.mark.ranks(2)
def test_constant_tokens_and_a_zero_head_hide_nothing():
    def reducing(*modules):
        def parallelize(model, mesh):
            for parameter in (parameter for number in modules for parameter in model[number].parameters()):
                parameter.register_post_accumulate_grad_hook(lambda p: torch.distributed.all_reduce(p.grad.div_(2)))
            return model

        options = {"data_parallel": "none", "loss": lambda y: -y[:, 0].mean()}
        return verdict_of(zero_head, same_tokens, parallelize=parallelize, **options)

    assert reducing(0, 1).proof.moved_weights and reducing(0, 1).passed
    assert [finding.label for finding in reducing(1).findings] == ["grad 0.weight"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("data_parallel", ["fsdp2", "fsdp1", "ddp"])
def test_moved_weights_and_weighted_losses_raise_no_alarm(data_parallel):
    verdict = verdict_of(zero_head, same_tokens, data_parallel=data_parallel)
    assert (verdict.verdict, verdict.proof.moved_weights, verdict.proof.weighted_losses) == ("pass", True, True)


@pytest.mark.ranks(1)
def test_a_case_that_sets_the_weights_back_is_not_blamed_for_that():
    def parallelize(model, mesh):
        nn.init.zeros_(model[1].weight)
        return model

    verdict = verdict_of(zero_head, same_tokens, parallelize=parallelize)
    assert (verdict.verdict, verdict.proof.moved_weights) == ("pass", False)
    assert says(verdict, Note.MOVED_WEIGHTS_NOT_JUDGED) and says(verdict, Message.SETS_WEIGHTS_ITSELF)


@periodic
def test_a_check_that_is_only_slow_gets_a_second_try(command, tmp_path):
    (tmp_path / "case.py").write_text(Path(HAND_REDUCED).read_text() + "\nimport time\ntime.sleep(9)")
    status, text = command("none", "check", tmp_path / "case.py", *BY_HAND, "--mesh=dp=2", "--timeout=8")
    assert status == 0, text
