"""`rankwise audit` on scripts as people write them. scripts/expected.toml has the right answers."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import pytest

from audits import SCRIPTS, audit
from commands import RANKWISE, assert_refused, rankwise, torchrun
from marks import on_2_13

EXPECTED = tomllib.loads((SCRIPTS / "expected.toml").read_text())
BY_DEFAULT = ("never-synchronised",)
CAUSES = {
    "never-synchronised": "they were never synchronised",
    "optimizer-before-sharding": "no optimizer holds them",
    "seed-per-rank": "replicas start from different weights",
    "data-by-global-rank": "tensor-parallel group got different data",
    "recomputed-dropout": "checkpointing changes the result",
    "schedule-per-microbatch": "the learning rate is",
    "microbatches-summed": "gradients are 4.000 times the reference's",
    "zero-bubble": "get no gradient",
}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@on_2_13
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in BY_DEFAULT else [pytest.mark.periodic]) for name in EXPECTED]
)
def test_each_script_gets_its_answer(tmp_path, descendants, name):
    expected = EXPECTED[name]
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    against = ["--against", f"{shlex.quote(sys.executable)} {expected['against']}"] if "against" in expected else []
    command = [*torchrun(), f"--nproc-per-node={expected['ranks']}", *expected["script"].split()]
    done, verdict = audit(tmp_path, *against, "--", *command)

    assert descendants.left_after(1) == []
    if "says" in expected:
        assert (done.returncode, expected["says"] in done.stderr.splitlines()[-1]) == (2, True), (
            done.stdout + done.stderr
        )
        return
    assert verdict, done.stderr
    assert (verdict["verdict"], verdict["stage"]) == (expected["verdict"], expected.get("stage")), done.stdout
    assert done.returncode == (expected["verdict"] != "pass")
    if "names" in expected:
        assert any(expected["names"] in finding["name"] for finding in verdict["findings"]), done.stdout
    assert CAUSES.get(name, "in effect: ") in done.stdout


SMALL = """
import os, sys, time, torch
from torch import nn

mode = sys.argv[1] if sys.argv[1:] else ""
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
assert mode != "customised" or customised
if mode == "renamed":
    model = nn.Sequential(model)
if mode == "scaled":
    model[0].weight.register_hook(lambda gradient: gradient * 1.001)
optimizer = torch.optim.SGD(model[-1].parameters() if mode == "part" else model.parameters(), 0.1)
print("the script's own words")
for step in range(0 if mode == "no step" else 100):
    if step == 1 and mode == "raise":
        raise KeyError("planted")
    if step == 1 and mode == "abort":
        os.abort()
    if step == 1 and mode == "sleep":
        open("asleep", "w").close()
        time.sleep(600)
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step + (mode == "other data")))

    def closure():
        optimizer.zero_grad()
        model(x).square().mean().backward()

    optimizer.step(closure)
"""


def small(folder, mode="", against=None, *flags):
    (folder / "train.py").write_text(SMALL)
    reference = [] if against is None else ["--against", shlex.join([sys.executable, "train.py", against])]
    return audit(folder, *reference, *flags, "--", sys.executable, "train.py", mode)


def test_a_pass_says_what_it_did_and_leaves_the_users_setup_alone(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins\nbuiltins.customised = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    done, verdict = small(tmp_path, "customised")
    assert (verdict["verdict"], [(run["name"], run["steps"]) for run in verdict["runs"]]) == ("pass", [("as given", 3)])
    assert "not checked: the loss's scaling" in done.stdout
    assert "the script's own words" not in done.stdout + done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["site", "train.py", "verdict.json"]


def test_a_gradient_that_is_a_thousandth_off(tmp_path):
    _, verdict = small(tmp_path, "scaled", "")
    assert [(finding["name"], finding["words"]) for finding in verdict["findings"]] == [
        ("0.weight", "is scaled by 1.001")
    ]


@pytest.mark.parametrize(
    ("mode", "kind", "words"),
    [
        ("raise", "error", "KeyError: 'planted'"),
        pytest.param("abort", "crash", "rank 0 died: Aborted", marks=pytest.mark.periodic),
        pytest.param("sleep", "hang", "in step 2", marks=pytest.mark.periodic),
        pytest.param("part", "mismatch", "no optimizer holds them", marks=pytest.mark.periodic),
    ],
)
def test_a_script_that_fails_gets_that_verdict(tmp_path, descendants, mode, kind, words):
    done, verdict = small(tmp_path, mode, None, "--timeout", 20 if mode == "sleep" else 200)
    assert (verdict["verdict"], verdict["ranks"], words in verdict["message"]) == (kind, [0], True), done.stdout
    assert ("the script's own words" in done.stdout) == (kind != "mismatch")
    assert descendants.left_after(1) == []


@pytest.mark.parametrize(
    ("mode", "against", "words"),
    [
        ("no step", None, "ended before its first optimizer step"),
        pytest.param("", "renamed", "names of the trained parameters do not match", marks=pytest.mark.periodic),
        pytest.param("", "other data", "saw other data in step 1", marks=pytest.mark.periodic),
    ],
)
def test_a_comparison_of_nothing_is_no_pass(tmp_path, mode, against, words):
    done, _ = small(tmp_path, mode, against)
    assert (done.returncode, words in done.stderr) == (2, True), done.stdout + done.stderr


SPAWNING = """
import os, sys, time, torch

def train(rank):
    if rank == 0:
        time.sleep(60)
    os._exit(7) if sys.argv[1] == "crash" else {}["planted"]

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.periodic
@pytest.mark.parametrize(
    ("kind", "words"), [("error", "KeyError: 'planted'"), ("crash", "rank 1 exited with status 7")]
)
def test_a_script_that_spawns_its_ranks_is_told_which_one_failed(tmp_path, kind, words):
    (tmp_path / "train.py").write_text(SPAWNING)
    _, verdict = audit(tmp_path, "--", sys.executable, "train.py", kind)
    assert (verdict["verdict"], verdict["ranks"], verdict["message"]) == (kind, [1], words)


def test_a_launch_over_several_nodes_is_refused():
    assert_refused(rankwise("audit", "--", "torchrun", "--nnodes=2", "train.py"), "one node")


@pytest.mark.periodic
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_the_audit_ends_the_script(tmp_path, descendants, number):
    (tmp_path / "train.py").write_text(SMALL)
    run = subprocess.Popen(
        [*RANKWISE, "audit", "--", sys.executable, "train.py", "sleep"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "asleep").exists():
        assert run.poll() is None
        time.sleep(0.05)
    run.send_signal(number)
    assert run.wait() not in (0, 1)
    assert descendants.left_after(5) == []


WRAPPED = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

how, rank, size = sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 13), nn.ReLU(), nn.Linear(13, 2))
if size > 1:
    dist.init_process_group("gloo")
    if how != "by hand":
        model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=how == "fsdp1")
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", enabled=how == "by hand")
for step in range(100):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
    loss = model(x[rank::size]).square().mean()
    scaler.scale(loss * (size if "summed" in sys.argv else 1)).backward()
    for parameter in model.parameters() if size > 1 and how == "by hand" else ():
        dist.all_reduce(parameter.grad.div_(size))
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


@pytest.mark.periodic
@pytest.mark.parametrize("how", ["fsdp1", "flat", "by hand"])
@pytest.mark.parametrize("mistake", ["", "summed"])
def test_fsdp1_flat_parameters_and_a_reduction_by_hand_with_a_scaler(tmp_path, how, mistake):
    (tmp_path / "train.py").write_text(WRAPPED)
    against = shlex.join([sys.executable, "train.py", how])
    done, _ = audit(tmp_path, "--against", against, "--", *torchrun(), "--nproc-per-node=2", "train.py", how, mistake)
    assert ("all 4 gradients are 2.000 times" if mistake else "pass on torch") in done.stdout, done.stdout + done.stderr
