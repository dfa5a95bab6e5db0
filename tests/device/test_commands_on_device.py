"""`ops` and `--ranks-adopt` on the pretend devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commands import with_json
from rankwise.operators.single import plain
from rankwise.operators.single.sample import Sample

ON_DEVICE = "--ranks-backend=gloo-cuda"


@pytest.mark.ranks(1)
def test_ops_tries_a_sample_on_the_cpu_first(device, monkeypatch):
    from pretend_cuda.native import state

    def lookup(index):
        return Sample.of("torch.gather", (torch.ones(2), 0, torch.tensor([index])), {})

    assert plain.plain_result(lookup(2), device) is None
    assert [value.device for value in plain.plain_result(lookup(1), device).forward.values()] == [device]
    monkeypatch.setattr(plain, "_is_accepted", lambda sample, start: True)
    with pytest.raises(RuntimeError, match="device-side assert"):
        plain.plain_result(lookup(2), device)
    state.is_lost = False  # Or the rank would fail as it ends.


def test_a_rule_that_ends_the_context_costs_one_trial_and_gets_a_script_for_the_device(tmp_path):
    case = str(Path(__file__).with_name("faulty_operator.py"))
    done, result = with_json(tmp_path, "ops", case, ON_DEVICE, "--scripts", tmp_path / "scripts")
    found = result["operators"][case]
    # Of the eight trials, two shard the table's rows.
    assert (found["verdict"], found["outcomes"]) == ("error", {"pass": 6, "error": 2}), done.stdout
    (script,) = (tmp_path / "scripts").iterdir()
    failed = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "device-side assert" in failed.stderr
    mended = subprocess.run([sys.executable, script], capture_output=True, env=os.environ | {"RULE": "right"})
    assert mended.returncode == 0, mended.stderr


def test_an_adopted_class_runs_on_the_devices_and_can_fail(pytester):
    pytester.makepyfile("""
        import torch
        import torch.distributed as dist
        from torch.testing._internal.common_distributed import MultiProcessTestCase, skip_if_lt_x_gpu

        class TestSum(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def total(self):
                dist.init_process_group("gloo", f"file://{self.file_name}", world_size=2, rank=self.rank)
                total = torch.full((2,), self.rank + 1, device=f"cuda:{self.rank}")
                dist.all_reduce(total)
                return total

            @skip_if_lt_x_gpu(2)
            def test_right(self):
                self.assertEqual(self.total().tolist(), [3, 3])

            @skip_if_lt_x_gpu(2)
            def test_wrong_device(self):
                self.total() + torch.ones(2, device="cuda:0")
    """)
    done = pytester.runpytest_subprocess("--ranks-adopt", ON_DEVICE)
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*rank 1: RuntimeError: *same device*", "rankwise: adopted: 2; ran torch's way: 0"])
