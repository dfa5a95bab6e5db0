"""The path of a large model, taken here by a small one, and the refusal of what will not fit."""

import os
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

from commands import RANKWISE, assert_refused, rankwise
from rankwise import UsageError
from rankwise.models import llama, mlp
from rankwise.parity.runs import builder
from rankwise.parity.storage import scratch, spill
from rankwise.records.findings import Reason
from small_models import model, one_call, scale_gradient, verdict_of

WIDE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear({width}, {width}) for _ in range({depth}))

    def forward(self, x):
        {body}
        for block in self.blocks:
            x = block(x)
        return x

build = Net
inputs = lambda: [torch.randn(2, {width})]
"""


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(builder, "LARGE", 10)
    monkeypatch.setattr(spill, "_MIN_BYTES", 1)


@pytest.mark.ranks(dp=2, tp=2)
@pytest.mark.parametrize(
    "options",
    [pytest.param({"steps": 2}, marks=pytest.mark.periodic), {"dtype": "bfloat16"}],
    ids=["steps", "bfloat16"],
)
def test_weights_on_disk_give_the_same_verdicts(as_if_large, mesh, capsys, rank, options):
    options = options | {"mesh": mesh, "tp_plan": llama.TP_PLAN, "parallelize": llama.parallelize, "dynamic": "off"}
    build, inputs = (lambda: llama.Decoder(1)), (lambda: llama.inputs()[:1])
    assert verdict_of(build, inputs, **options).passed
    assert ("of memory and" in capsys.readouterr().err) == (rank == 0)
    factor = 1.001 if "steps" in options else 1.03
    assert verdict_of(build, inputs, backend=scale_gradient(factor), **options).verdict == "mismatch"
    dist.barrier()
    assert list(scratch.scratch_root().glob("rankwise-*")) == []


@pytest.mark.ranks(replicate=2)
def test_ranks_that_share_files_still_have_their_own_weights(as_if_large, mesh, rank):
    def build():
        torch.manual_seed(rank)
        return mlp.MLPBlock(16)

    assert verdict_of(build, one_call, mesh=mesh).findings[0].reason == Reason.REPLICAS_DIFFER


@pytest.mark.ranks(1)
def test_running_out_of_memory_in_float64_is_no_note():
    greedy = model(lambda layer, x: layer(x) + torch.empty(2**50 if x.dtype == torch.float64 else 1).zero_()[0])
    with pytest.raises(UsageError, match="ran out of memory in float64"):
        verdict_of(greedy, one_call)


@pytest.mark.periodic
def test_a_model_that_cannot_fit_is_refused_without_being_built(tmp_path):
    (tmp_path / "case.py").write_text(WIDE.format(width=4096, depth=20_000, body=""))
    done = rankwise("check", tmp_path / "case.py", "--backend=eager")
    assert_refused(done, "of its 20000 blocks (--layers")
    assert "335,626M parameters need about" in done.stderr


@pytest.mark.parametrize("end", ["crash", "killed"])
@pytest.mark.periodic
def test_scratch_files_go_however_the_run_ends(tmp_path, descendants, end):
    trouble = "os.abort()" if end == "crash" else "(open('started', 'w'), time.sleep(600))"
    body = f"import os, time; x.dtype == torch.float64 and {trouble}"
    (tmp_path / "case.py").write_text(WIDE.format(width=8, depth=1, body=body))
    (temporary := tmp_path / "tmp").mkdir()
    command = [*RANKWISE, "check", "case.py", "--mesh=dp=2", "--backend=eager"]
    run = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)})
    if end == "killed":
        while not (tmp_path / "started").exists():
            assert run.poll() is None
            time.sleep(0.05)
        assert list(temporary.glob("rankwise-*/scratch/rankwise-*/*/*"))
        run.send_signal(signal.SIGKILL)
    assert run.wait() == (1 if end == "crash" else -signal.SIGKILL)
    assert descendants.left_after(5) == []
    assert list(temporary.glob("rankwise-*")) == []
