import os
import signal
import subprocess

import pytest

from commands import RANKWISE, rankwise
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


@pytest.mark.periodic
def test_a_killed_sweep_resumes_and_blames_exactly_the_planted_cells(tmp_path, descendants):
    write_cases(tmp_path)
    command = [*SWEEP, "--results", "out.jsonl", "--repeat", "2", "--iterations-per-run", "2"]
    first = subprocess.Popen([*RANKWISE, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    next(line for line in first.stderr if "cell 5 of 6" in line)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    assert descendants.left_after(3) == []
    assert 4 <= len(read_results(tmp_path / "out.jsonl")) < 6
    assert "unfinished runs" in rankwise("report", "out.jsonl", cwd=tmp_path).stdout

    assert rankwise(*command, "--resume", cwd=tmp_path).returncode == 1
    results = read_results(tmp_path / "out.jsonl")
    assert len({result.test for result in results}) == len(results) == 6
    assert {result.test: result.details["verdict"] for result in results if result.failed} == {
        "crashes.py::eager-eval-dp=1": "crash",
        "wrong.py::eager-train-dp=1": "mismatch",
    }
    assert all((result.details["timing"] is None) == result.failed for result in results)
    assert results[0].details["timing"]["speedup"] > 0
    reported = rankwise("report", "out.jsonl", cwd=tmp_path).stdout
    assert "newly failing (2)" in reported
    assert "unfinished" not in reported

    (tmp_path / "crashes.py").write_text(CASE.format(forward=FORWARDS["fine"]))
    assert rankwise(*SWEEP, "--results", "out.jsonl", "--retry-failed", cwd=tmp_path).returncode == 1
    assert [(result.test, result.outcome) for result in read_results(tmp_path / "out.jsonl")[6:]] == [
        ("crashes.py::eager-train-dp=1", "passed"),
        ("crashes.py::eager-eval-dp=1", "passed"),
        ("wrong.py::eager-train-dp=1", "failed"),
    ]


TIMED = """
import os, torch

def planted(graph, inputs):
    kernels = os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], "kernels")
    is_timed = not torch._inductor.config.fallback_random
    assert not (is_timed and os.path.exists(kernels)), "the kernels were cached"
    os.makedirs(kernels, exist_ok=True)
    if is_timed:
        {when_timed}
    return graph.forward

torch._dynamo.register_backend(planted)
build = lambda: torch.nn.Linear(3, 3)
inputs = lambda: [torch.randn(2, 3)]
"""


def timed_cell(folder, when_timed):
    (folder / "case.py").write_text(TIMED.format(when_timed=when_timed))
    flags = ["--backend", "planted", "--mesh", "dp=1", "--repeat", 2, "--results", "out.jsonl"]
    rankwise("sweep", "case.py", *flags, cwd=folder, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder)})
    (result,) = read_results(folder / "out.jsonl")
    return result


@pytest.mark.periodic
def test_timing_compiles_from_cold_and_keeps_each_sides_memory_apart(tmp_path):
    result = timed_cell(tmp_path, "torch.ones(2**27)")
    assert result.outcome == "passed", result.message
    timing = result.details["timing"]
    assert timing["peak_memory_bytes"] - timing["eager_peak_memory_bytes"] > 2**28


@pytest.mark.periodic
def test_a_crash_while_timing_is_not_blamed_on_the_reference(tmp_path):
    result = timed_cell(tmp_path, "os.abort()")
    assert (result.details["verdict"], result.details["stage"]) == ("crash", "compiled"), result.message
    assert result.rerun.startswith("rankwise sweep case.py")
    assert result.details["timing"] is None
