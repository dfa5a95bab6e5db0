import signal
import subprocess

from commands import RANKWISE, assert_refused, rankwise
from rankwise.records.results import read_results

CASE = """
import os, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return {forward}

build = lambda: Net(3, 3)
inputs = lambda: [{{"x": torch.randn(2, 3)}}]
"""
FORWARDS = {
    "fine": "super().forward(x).tanh()",
    "crashes": "super().forward(x) if self.training else os.abort()",
    "wrong": "super().forward(x) + (self.training and torch.compiler.is_compiling())",
}
SWEEP = ["sweep", *(f"{name}.py" for name in FORWARDS), "--backend", "eager", "--train", "--eval", "--mesh", "dp=1"]


def write_cases(folder):
    for name, forward in FORWARDS.items():
        (folder / f"{name}.py").write_text(CASE.format(forward=forward))


def test_a_killed_sweep_resumes_and_blames_exactly_the_planted_cells(tmp_path, descendants):
    write_cases(tmp_path)
    command = [*SWEEP, "--results", "out.jsonl", "--repeat", "2", "--iterations-per-run", "2"]
    first = subprocess.Popen([*RANKWISE, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    next(line for line in first.stderr if "cell 5 of 6" in line)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    assert descendants.left_after(3) == []
    assert 4 <= len(read_results(tmp_path / "out.jsonl")) < 6

    assert rankwise(*command, "--resume", cwd=tmp_path).returncode == 1
    results = read_results(tmp_path / "out.jsonl")
    assert len({result.test for result in results}) == len(results) == 6
    assert {result.test: result.details["verdict"] for result in results if result.failed} == {
        "crashes.py::eager-eval-dp=1": "crash",
        "wrong.py::eager-train-dp=1": "mismatch",
    }
    assert all((result.details["timing"] is None) == result.failed for result in results)
    assert results[0].details["timing"]["speedup"] > 0
    assert "newly failing (2)" in rankwise("report", "out.jsonl", cwd=tmp_path).stdout

    for name in FORWARDS:
        (tmp_path / f"{name}.py").write_text(CASE.format(forward=FORWARDS["fine"]))
    assert rankwise(*SWEEP, "--results", "out.jsonl", "--retry-failed", cwd=tmp_path).returncode == 0
    assert len(read_results(tmp_path / "out.jsonl")) == 8


def test_selecting_cells(tmp_path):
    write_cases(tmp_path)

    def listed(*flags):
        return rankwise(*SWEEP, "--dry-run", *flags, cwd=tmp_path).stdout.split()

    assert listed("--filter", "eval", "--exclude", "^(wrong|crashes)") == ["fine.py::eager-eval-dp=1"]
    assert sorted(listed("--shard", "1/2") + listed("--shard", "2/2")) == sorted(listed())
    assert len(listed("--dtype", "float32", "--dtype", "bfloat16")) == 12
    for flags, complaint in (
        (["--filter", "none"], "no cell"),
        (["--dtype", "fp8"], "fp8"),
        (["--resume"], "--results"),
    ):
        assert_refused(rankwise(*SWEEP, *flags, cwd=tmp_path), complaint)
