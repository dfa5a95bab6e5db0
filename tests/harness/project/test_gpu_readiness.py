"""What can be known of the GPU path without a GPU."""

import os
import runpy
import site
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from commands import ROOT, rankwise
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, read_results

ABSENT = ("expecttest", "platformdirs", "uv", "matplotlib")
TOOL = ROOT / "tools" / "gpu_acceptance.py"


@pytest.mark.ranks(2, timeout=7200)
def test_subgroups_outwait_the_tests_timeout():
    groups = [dist.group.WORLD, dist.new_group([0, 1]), dist.new_group(backend="gloo")]
    waits = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
    assert len(waits) == 1
    assert waits.pop() > 7200


@pytest.mark.parametrize(("driver_sees", "available"), [(0, False), (1, True)], ids=["too old", "working"])
def test_nvml_is_believed_only_if_the_driver_agrees(pytester, driver_sees, available):
    pytester.makeconftest(f"""
        import os, torch
        from rankwise.internals.cuda import keep_cuda_forkable
        keep_cuda_forkable()
        ASKED_BY = []
        torch.cuda._is_compiled = lambda: True
        torch.cuda.device_count = lambda: 1
        torch._C._cuda_getDeviceCount = lambda: ASKED_BY.append(os.getpid()) or {driver_sees}
    """)
    pytester.makepyfile(f"""
        import torch
        from conftest import ASKED_BY

        def test_without_a_marker():
            assert torch.cuda.is_available() is {available}
            assert bool(ASKED_BY) is not {available}, "asking a working driver here would break CUDA in forks"
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.periodic
def test_the_command_and_the_plugin_load_without_the_four_packages(pytester, monkeypatch):
    pytester.makepyfile(**{f"absent/{name}": "raise ImportError" for name in ABSENT})
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "absent"))
    assert rankwise("check", "mlp", "--mesh=dp=1", "--backend=eager", "--calls=1").returncode == 0
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # platformdirs has a plugin of its own.
    assert pytester.runpytest_subprocess("-prankwise.plugin", "--collect-only", ROOT / "tests" / "distributed").ret == 0


def test_with_no_gpu_the_acceptance_run_refuses_and_leaves_no_old_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "gpu.jsonl").touch()
    done = subprocess.run([sys.executable, TOOL, "--out", tmp_path], capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no GPU" in done.stderr


@pytest.mark.parametrize(
    ("sharing_says", "rest_on", "failures"),
    [(None, "nccl", 1), ("Duplicate GPU detected", "gloo-cuda", 1), ("wrong sum on cuda:0", "gloo-cuda", 3)],
)
def test_on_one_gpu_a_refusal_falls_back_and_a_failure_stops_nothing(tmp_path, sharing_says, rest_on, failures):
    tool, asked = SimpleNamespace(**runpy.run_path(str(TOOL))), []

    class Scripted(tool.Acceptance):
        def command(self, arguments, way, seconds):
            return None

        def pytest(self, step, way):
            asked.append((step.name, way.backend))
            trouble = sharing_says if way.shares else None
            trouble = "planted" if "aot_eager" in step.name else trouble
            return [Result(step.name, "failed" if trouble else "passed", "2.11.0", "", message=trouble or "")]

    with (tmp_path / "log").open("w") as log:
        run = Scripted(ResultLog(tmp_path / "results", False, "2.11.0"), log, tmp_path)
        run.run(tool.SHARED, tool.GLOO_ON_GPUS)
    assert asked[:3] == [("all-reduce on four", "nccl")] * 2 + [("all-reduce on one", "nccl")]
    assert asked[-len(tool.LATER_STEPS) :] == [(step.name, rest_on) for step in tool.LATER_STEPS]
    assert run.failures == failures


@pytest.mark.periodic
def test_the_rehearsal_passes_with_no_install_and_without_the_four_packages(tmp_path):
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for entry in (entry for folder in site.getsitepackages() for entry in Path(folder).iterdir()):
        if entry.name.partition("-")[0] not in ABSENT and "rankwise" not in entry.name:
            os.symlink(entry, packages / entry.name)
    python = tmp_path / "env" / "bin" / "python"
    for name in (*ABSENT, "rankwise"):
        assert subprocess.run([python, "-c", f"import {name}"], capture_output=True).returncode == 1
    command = ["make", "test-gpu", f"PYTHON={python}", f"ARGS=--rehearse --out {tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # Eleven steps, one of which has four cells. Those with the known fix exist only where torch has that bug.
    assert sum("with_known_fix" not in result.test for result in read_results(tmp_path / "gpu-rehearsal.jsonl")) == 14
    assert rankwise("report", tmp_path / "gpu-rehearsal.jsonl").returncode == 0
