"""`rankwise audit` on frameworks' own trainers. Each gets an environment of its own, on top of the torch under test."""

import shlex
import sys
from pathlib import Path

import pytest

from audits import GROUPS, SCRIPTS, assert_gets_its_answer, audit
from commands import ROOT, torchrun
from marks import on_2_13

pytestmark = [pytest.mark.periodic, on_2_13]
HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _with_the_helpers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "support"), prepend=":")


@pytest.mark.parametrize(
    ("strategy", "mistake", "words"),
    [
        ("ddp", "", "DDP on 2 ranks, 50 steps in 2 shortened epochs"),
        ("fsdp2", "", "FSDP2 on 2 ranks"),
        ("ddp", "rate-by-devices", "the learning rate is 0.002, but 0.001"),
        ("fsdp2", "divided-twice", "all 7 gradients are 0.5000 times"),
    ],
)
def test_lightning(tmp_path, python_with, descendants, strategy, mistake, words):
    script = [python_with("lightning==2.6.*"), str(SCRIPTS / "with_lightning.py")]
    done, verdict = audit(tmp_path, "--against", shlex.join([*script, "single"]), "--", *script, strategy, mistake)
    assert (done.returncode, words in done.stdout) == (bool(mistake), True), done.stdout + done.stderr
    assert mistake or verdict["checks"]["resume"]["result"] == "pass", done.stdout
    assert descendants.left_after(1) == []


PIPELINE = "--parallelism.pipeline-parallel-degree=2 --parallelism.pipeline-parallel-schedule=1F1B"


@pytest.mark.parametrize(
    ("ranks", "flags", "mistake", "words"),
    [
        (2, "--training.local-batch-size=2", "", "FSDP2 on 2 ranks"),
        (4, "--training.local-batch-size=2 --parallelism.tensor-parallel-degree=2", "", "FSDP2 and TP on 4 ranks"),
        (2, f"--training.local-batch-size=4 {PIPELINE}", "", "on 2 ranks"),
        (2, "--training.local-batch-size=2", "divided-twice", "gradients are 0.5000 times"),
    ],
    ids=["fsdp", "fsdp-tp", "pipeline", "divided-twice"],
)
def test_torchtitan(tmp_path, python_with, monkeypatch, ranks, flags, mistake, words):
    python = python_with("torchtitan==0.3.0", "triton")
    monkeypatch.setenv("MISTAKE", mistake)

    def trainer(count, own_flags):
        launcher = [python, *torchrun()[1:], f"--nproc-per-node={count}"]
        return [*map(str, launcher), str(SCRIPTS / "with_torchtitan.py"), *own_flags.split()]

    alone = trainer(1, "--training.local-batch-size=4")
    done, _ = audit(tmp_path, "--against", shlex.join(alone), "--", *trainer(ranks, flags))
    assert (done.returncode, words in done.stdout) == (bool(mistake), True), done.stdout + done.stderr


def test_accelerate_launch(tmp_path):
    launcher = [sys.executable, HERE / "accelerate_on_loopback.py", "--multi_gpu", "--num_processes=2"]
    script = str(SCRIPTS / "with_accelerate.py")
    done, _ = audit(tmp_path, "--against", shlex.join([sys.executable, script]), "--", *launcher, script, "--batch=4")
    assert (done.returncode, "DDP on 2 ranks" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize("name", GROUPS["deepspeed"])
def test_deepspeed(tmp_path, python_with, monkeypatch, name):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert_gets_its_answer(tmp_path, GROUPS["deepspeed"][name], python_with("deepspeed==0.20.4"))
