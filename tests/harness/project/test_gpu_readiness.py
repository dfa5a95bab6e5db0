"""What can be known of the GPU path without a GPU."""

import json
import os
import runpy
import site
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from commands import ROOT, rankwise
from rankwise.internals import flight_recorder, modes
from rankwise.internals.startup import backend_of
from rankwise.ranks.network import interface_towards, local_settings
from rankwise.ranks.protocol import BACKEND_CONFIGS, RankConfig
from rankwise.records.known_bugs import known_bugs
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, read_results

ABSENT = ("expecttest", "platformdirs", "uv", "matplotlib")
TOOL = ROOT / "tools" / "gpu_acceptance.py"


@pytest.mark.parametrize(("backend", "on_gpus"), [("nccl", "nccl"), ("gloo-cuda", "gloo")])
def test_a_group_on_gpus_takes_cpu_tensors_too_and_keeps_its_name(backend, on_gpus):
    assert dist.BackendConfig(BACKEND_CONFIGS[backend]).get_device_backend_map() == {"cpu": "gloo", "cuda": on_gpus}
    assert backend_of(BACKEND_CONFIGS[backend], "cuda") == backend
    assert backend_of(BACKEND_CONFIGS[backend], "cpu") == "gloo"


@pytest.mark.ranks(2, timeout=7200)
def test_subgroups_outwait_the_tests_timeout():
    groups = [dist.group.WORLD, dist.new_group([0, 1]), dist.new_group(backend="gloo")]
    waits = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
    assert len(waits) == 1
    assert waits.pop() > 7200


@pytest.mark.ranks(1)
@pytest.mark.parametrize("takes_a_backend", [False, True], ids=["2.13", "2.16"])
def test_every_flight_recorder_is_read_under_nccl(monkeypatch, takes_a_backend):
    def dump(name):
        return json.dumps({"entries": [{"profiling_name": name, "time_created_ns": 1, "record_id": 0}]})

    recorders = (lambda backend="gloo": dump(backend)) if takes_a_backend else (lambda: dump("gloo"))
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", recorders)
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda: dump("legacy"), raising=False)
    monkeypatch.setattr(torch, "__version__", "2.16.0" if takes_a_backend else "2.13.0")
    read = {entry["profiling_name"] for entry in flight_recorder._entries("nccl")}
    assert read >= {"gloo", "legacy", *(["nccl2"] if takes_a_backend else [])}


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


def test_shared_gpus_overrule_infiniband_on_one_machine_and_use_one_way_of_sharing():
    config = RankConfig(1, 2, 1, 2, "nccl", 0, True, True, "", 1)
    assert (
        local_settings(config, {"NCCL_NET": "IB"}).items()
        >= {"NCCL_NET": "Socket", "NCCL_HOSTID": "rankwise-1"}.items()
    )
    assert local_settings(replace(config, one_machine=False), {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}) == {}


def test_gloo_takes_the_interface_that_leads_to_the_first_node():
    assert interface_towards("127.0.0.1", 9) == "lo"


def test_randomness_is_switched_off_inside_dtensors_higher_order_operator():
    from torch._prims import rng_prims

    if hasattr(rng_prims, "run_dtensor_rng_op"):
        draw = rng_prims.run_dtensor_rng_op
    else:  # Before torch 2.12, DTensor calls the operator itself.
        draw = lambda start, end, operator, *args: operator(*args)  # noqa: E731
    with modes.NoRandomness():
        kept, mask = draw(0, 4, torch.ops.aten.native_dropout.default, torch.ones(64), 0.5, True)
    assert mask.all()
    assert kept.eq(2).all()


def test_the_probe_reads_the_tuple_of_cudnns_rnn(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    rnn = torch.ops.aten._cudnn_rnn.default
    result = (torch.ones(1).as_subclass(OnGpu), torch.ones(1, dtype=torch.uint8))
    for precision in ("tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", precision)
        assert modes._is_low_precision(rnn, result) == (precision == "tf32")
    assert modes._is_low_precision(rnn, (torch.ones(1).half(),))
    assert [modes.draws(rnn, [dropout] * 16, {}) for dropout in (0.0, 0.1)] == [False, True]


def test_a_known_bug_may_spare_a_device():
    bug = known_bugs()["checkpointed-randomness"]
    settings = [("cpu", "float32"), ("cuda", "float32"), ("cuda", "bfloat16")]
    assert [bug.affects("2.13.0", *setting) for setting in settings] == [True, False, True]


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
    # The cells with the known fix exist only where torch has that bug.
    assert sum("with_known_fix" not in result.test for result in read_results(tmp_path / "gpu-rehearsal.jsonl")) == 21
    assert rankwise("report", tmp_path / "gpu-rehearsal.jsonl").returncode == 0
