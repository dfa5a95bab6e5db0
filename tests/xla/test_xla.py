"""XLA against eager on the CPU. `make test-xla` runs this in an environment that has torch_xla."""

import pytest

from commands import assert_refused, rankwise, with_json

pytestmark = pytest.mark.xla

MODES = pytest.mark.parametrize("mode", [["--device", "xla"], ["--backend", "openxla"]], ids=["lazy", "openxla"])
WRONG_ON_XLA = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return y.detach() + (1.001 if x.device.type == "xla" else 1) * (y - y.detach())

build = lambda: Net(6, 6)
inputs = lambda: [torch.randn(4, 6)]
"""


@MODES
@pytest.mark.parametrize("model", ["moco", "bert"])
def test_five_steps_match_eager(tmp_path, model, mode):
    done, verdict = with_json(tmp_path, "check", f"builtin:{model}", *mode, "--steps", 5)
    proof = verdict["proof"]
    assert verdict["verdict"] == "pass", done.stdout
    assert proof["device_executions"] >= 5
    assert bool(proof["graphs"]) == ("openxla" in mode)
    assert ("aten::_local_scalar_dense" in proof["fallbacks"]) == (model == "moco")


@MODES
def test_a_planted_wrong_gradient_is_caught(tmp_path, mode):
    (tmp_path / "case.py").write_text(WRONG_ON_XLA)
    _, verdict = with_json(tmp_path, "check", tmp_path / "case.py", *mode)
    assert verdict["verdict"] == "mismatch"
    assert {finding["kind"] for finding in verdict["findings"]} == {"grad"}


def test_a_model_that_stays_on_the_cpu_proves_nothing(tmp_path):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, rows): return torch.ones(rows).sin()\n"
    (tmp_path / "case.py").write_text(source + "build = Net\ninputs = lambda: [3]")
    _, verdict = with_json(tmp_path, "check", tmp_path / "case.py", "--device", "xla", "--eval")
    assert (verdict["verdict"], verdict["message"]) == ("uncompiled", "xla executed nothing")


def test_explain_and_sweep(tmp_path):
    (tmp_path / "case.py").write_text(WRONG_ON_XLA)
    done, found = with_json(tmp_path, "explain", tmp_path / "case.py", "--device", "xla")
    assert found["verdict"] == "mismatch"
    assert "smallest failing command" in done.stdout
    swept = rankwise("sweep", "case.py", "--backend", "openxla", "--train", "--eval", "--repeat", 1, cwd=tmp_path)
    assert [line.split()[0] for line in swept.stdout.splitlines() if "::" in line] == ["mismatch", "pass"]


def test_lazy_tensors_are_timed_against_the_cpu(tmp_path):
    logged = WRONG_ON_XLA.replace("y = super", "open('devices', 'a').write(x.device.type + ' '); y = super")
    (tmp_path / "case.py").write_text(logged.replace("1.001", "1"))
    flags = ["--device", "xla", "--repeat", 1, "--iterations-per-run", 4]
    assert "pass       case.py::lazy-train" in rankwise("sweep", "case.py", *flags, cwd=tmp_path).stdout
    assert (tmp_path / "devices").read_text().split()[-14:] == ["cpu"] * 7 + ["xla"] * 7


def test_a_recipe_that_xla_cannot_run_is_refused():
    assert_refused(rankwise("check", "mlp", "--device", "xla", "--backend", "inductor"), "--backend inductor")
