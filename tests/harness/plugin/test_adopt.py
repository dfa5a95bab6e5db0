"""`--ranks-adopt` on samples/torchs_classes.py."""

import json
import re
import shutil
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("samples") / "torchs_classes.py"


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copy(SAMPLE, pytester.path / "test_it.py")

    def run(*arguments):
        done = pytester.runpytest_subprocess("--ranks-results=results.jsonl", *arguments)
        lines = (pytester.path / "results.jsonl").read_text().splitlines()
        return done, {result["test"].partition("::")[2]: result for result in map(json.loads, lines)}

    return run


def assert_outcomes(results, count, late):
    expected = {
        test: re.search("xfailed|passed|skipped|failed|late", test)[0].replace("late", late) for test in results
    }
    assert ({test: result["outcome"] for test, result in results.items()}, len(results)) == (expected, count)


def test_outcomes_are_torchs_but_for_a_late_death(run, descendants):
    done, results = run("--ranks-adopt", "-k", "not hang")
    assert_outcomes(results, 15, late="failed")
    failure = results["TestPlain::test_failed_on_one_rank"]
    assert (failure["failing_rank"], failure["devices"]) == (1, ["cpu", "cpu"])
    assert failure["message"].startswith("RuntimeError: rank 1: KeyError: 'planted")
    assert failure["rerun"].endswith("--ranks-adopt")
    assert "rank 1 died of SIGABRT" in results["TestPlain::test_late_abort"]["message"]
    done.stdout.fnmatch_lines(["*Captured stdout rank 1*", "words of rank 1"])
    done.stdout.fnmatch_lines(["rankwise: adopted: 1?; ran torch's way: 0"])
    assert descendants.left_after(2) == []


@pytest.mark.periodic
def test_without_the_flag_the_same_classes_end_as_their_names_say(run):
    done, results = run("-k", "not hang")
    assert_outcomes(results, 15, late="passed")
    done.stdout.no_fnmatch_line("rankwise:*")


@pytest.mark.periodic
def test_a_hang_is_explained_under_xdist(run, descendants):
    done, results = run("--ranks-adopt", "--ranks-timeout=5", "-n2", "-k", "hang or TestDTensor")
    assert re.search(r"timed out after 5 s: .*barrier", results["TestHang::test_hang"]["message"]), done.stdout.str()
    assert results["TestDTensor::test_passed"]["outcome"] == "passed"
    done.stdout.fnmatch_lines(["rankwise: adopted: 2; ran torch's way: 0"])
    assert descendants.left_after(2) == []


@pytest.mark.periodic
def test_under_xdist_one_adopted_test_at_a_time_has_the_gpus(pytester):
    pytester.makeconftest("from rankwise.ranks import machine\nmachine.usable_gpus = lambda: 8")
    pytester.makepyfile("""
        import os, time, torch
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        torch._C._distributed_c10d._dump_nccl_trace_json = lambda: "{}"
        torch.cuda.synchronize = torch.cuda.set_device = None

        class TestOnGpuZero(MultiProcessTestCase):
            world_size = 1

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_a(self):
                os.mkdir("cuda:0")
                time.sleep(5)
                os.rmdir("cuda:0")

            def test_b(self):
                TestOnGpuZero.test_a(self)
    """)
    pytester.runpytest_subprocess("--ranks-adopt", "-n2").assert_outcomes(passed=2)


ASK_FOR_GPUS = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing._internal import common_fsdp
from torch.testing._internal.common_distributed import skip_if_lt_x_gpu
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms
from torch.testing._internal.distributed._tensor.common_dtensor import skip_unless_torch_gpu

def mean_gradient(test):
    model = FullyShardedDataParallel(torch.nn.Linear(4, 4, bias=False), use_orig_params=True)
    model(torch.full((1, 4), float(dist.get_rank()))).sum().backward()
    test.assertEqual(model.weight.grad, torch.full((4,), 1.5))

class TestDTensor(DTensorTestBase):
    @with_comms
    @skip_if_lt_x_gpu(4)
    def test_passed(self): mean_gradient(self)

    @skip_unless_torch_gpu
    def test_failed(self): raise KeyError("planted")

class TestEight(DTensorTestBase):
    world_size = 8

    @with_comms
    @skip_if_lt_x_gpu(8)
    def test_passed(self): self.assertEqual(self.build_device_mesh().size(), 8)

class TestFSDP(common_fsdp.FSDPTest):
    def test_passed(self): mean_gradient(self)

class TestByCudasCount(common_fsdp.FSDPTest):
    world_size = torch.cuda.device_count()

    def test_skipped(self): pass

class TestContinuous(getattr(common_fsdp, "FSDPTestContinuous", common_fsdp.FSDPTest)):
    def test_passed(self): mean_gradient(self)
"""


def test_with_gloo_tests_that_ask_for_gpus_run_on_the_cpu(pytester, run):
    (pytester.path / "test_it.py").write_text(ASK_FOR_GPUS)
    done, results = run("--ranks-adopt", "--ranks-backend=gloo")
    assert_outcomes(results, 6, late="")
    assert "planted" in results["TestDTensor::test_failed"]["message"]
    done.stdout.fnmatch_lines(["rankwise: 5 tests ask for GPUs, and ran on the CPU*"])


@pytest.mark.periodic
def test_without_that_backend_they_skip(pytester, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (pytester.path / "test_it.py").write_text(ASK_FOR_GPUS)
    run("--ranks-adopt", "-k", "not ByCudasCount")[0].assert_outcomes(skipped=5)
