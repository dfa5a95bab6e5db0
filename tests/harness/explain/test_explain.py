import json
import shlex
import signal
import subprocess

import pytest

from case_files import CASES, ERRORS, EXPECTED, GOOD
from commands import RANKWISE, with_json
from marks import on_2_13

BY_DEFAULT = ("tp_unties_weights",)
INDUCTOR_CULPRITS = {"scaled_add_after_matmul": "pattern addmm", "fused_attention_permuted_key": "_sfdp_pattern"}
WHERE = {"wrong_decomposition": ("body.4", "backward"), "tp_unties_weights": ("2", "grad weight")}


@on_2_13
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in BY_DEFAULT else [pytest.mark.periodic])
        for name, expected in EXPECTED.items()
        # A compiled stage with no first bad backend is for `check` alone.
        if expected["verdict"] != "pass" and (expected["stage"] != "compiled" or "first_bad_backend" in expected)
    ],
)
def test_each_case_is_explained_and_reproduced(tmp_path, monkeypatch, name):
    expected = EXPECTED[name]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "users-cache"))
    outputs = ["--repro", tmp_path / "repro.py", "--report", tmp_path / "report.md", "--ranks-backend=gloo"]
    done, found = with_json(tmp_path, "explain", CASES / f"{name}.py", *shlex.split(expected["flags"]), *outputs)

    assert done.returncode == 1
    for key in ("verdict", "stage", "first_bad_backend"):
        assert found[key] == expected.get(key), done.stdout
    if culprit := expected.get("culprit", INDUCTOR_CULPRITS.get(name)):
        assert culprit in found["culprit"]
    if name in WHERE:
        assert (found["location"]["module"], found["location"]["what"]) == WHERE[name]
        assert found["location"]["source"].startswith(str(CASES))
    if found["verdict"] == "error":
        assert ERRORS[name] in found["message"]
    assert "rankwise" not in (tmp_path / "repro.py").read_text()
    assert found["smallest_command"] in (tmp_path / "report.md").read_text()
    assert not (tmp_path / "users-cache").exists()


WRONG_AFTER_A_STEP = """
def parallelize(model, mesh):
    start = model.bias.detach().clone()
    model.weight.register_hook(lambda gradient: gradient * (1 if torch.equal(model.bias, start) else 1.5))
    return model
"""


@pytest.mark.periodic
@pytest.mark.parametrize("kind", ["steps", "hf"])
def test_a_reproducer_is_written_for(tmp_path, tiny_llama, kind):
    (tmp_path / "case.py").write_text(GOOD + WRONG_AFTER_A_STEP)
    case = {
        "steps": ["case.py", "--mesh=dp=1", "--steps=2", "--calls=1"],
        # FSDP1 unties the embedding.
        "hf": [tiny_llama, "--layers=1", "--mesh=dp=2,tp=2", "--data-parallel=fsdp1"],
    }
    done, _ = with_json(
        tmp_path, "explain", *case[kind], "--ac=none", "--backend=eager", "--repro=repro.py", cwd=tmp_path
    )
    assert (tmp_path / "repro.py").exists(), done.stdout


def test_a_healthy_case_takes_one_run(tmp_path):
    done, found = with_json(tmp_path, "explain", "mlp", "--mesh", "dp=1", "--backend", "eager")
    assert (done.returncode, found["trials"], found["first_bad_backend"], found["culprit"]) == (0, 1, None, None)


SLOW_AFTER_FIRST_TRIAL = """
import os, time, torch

if os.path.exists("tried"):
    time.sleep(600)
open("tried", "w").close()

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_compiling()

build = lambda: Net(3, 3)
inputs = lambda: [torch.randn(2, 3)]
"""


@pytest.mark.parametrize("how", ["interrupted", "the budget ran out"])
@pytest.mark.periodic
def test_stopping_early_gives_what_is_known(tmp_path, descendants, how):
    (tmp_path / "case.py").write_text(SLOW_AFTER_FIRST_TRIAL)
    budget = "600" if how == "interrupted" else "25"
    run = subprocess.Popen(
        [*RANKWISE, "explain", "case.py", "--mesh", "dp=1", "--backend", "eager", "--budget", budget, "--json=out"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    if how == "interrupted":
        next(line for line in run.stderr if "trial 2" in line)
        run.send_signal(signal.SIGINT)
    output = run.communicate(timeout=100)[0]
    assert run.returncode == 1
    found = json.loads((tmp_path / "out").read_text())
    assert (found["verdict"], found["first_bad_backend"], found["stopped"]) == ("mismatch", "eager", how), output
    assert descendants.left_after(3) == []
