"""`rankwise audit` on small scripts that fail, hang or are slow, and its options."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from audits import audit
from commands import RANKWISE, assert_refused, rankwise, torchrun
from rankwise.audit.launch.launcher import open_launcher
from rankwise.audit.options import AuditOptions
from rankwise.audit.recording import Recordings
from rankwise.audit.runner import Runner
from rankwise.audit.runs import Confirm, First

SMALL = """
import ctypes, os, sys, time, torch
from torch import nn

mode = sys.argv[1] if sys.argv[1:] else ""
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
assert mode != "customised" or customised
if mode == "missing import":
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.sleep, 3, None)  # The process outlives its Python, as it does on a busy machine.
    import no_such_module
if mode == "renamed":
    model = nn.Sequential(nn.Identity(), *model)
if mode == "slow":
    def slow_backend(graph, inputs):
        time.sleep(25)
        return graph.forward
    model = torch.compile(model, backend=slow_backend)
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
    if step == 5 and mode == "exit":
        exit(3)
    if step == 5 and mode == "kill":
        os.kill(os.getpid(), 9)
    time.sleep(8 * (mode == "slow" and step < 3))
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
    done, verdict = small(tmp_path, "customised", None, "--keep=kept", "--skip=data")
    assert (verdict["verdict"], [(run["name"], run["steps"]) for run in verdict["runs"]]) == (
        "pass",
        [("as given", 50)],
    )
    assert [name for name, check in verdict["checks"].items() if check["result"] == "pass"] == ["finite", "optimizer"]
    assert verdict["checks"]["data"]["reason"] == "skipped"
    assert "the script's own words" not in done.stdout + done.stderr
    assert "the script's own words" in (tmp_path / "kept" / "run1" / "output.log").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "site", "train.py", "verdict.json"]


def test_a_gradient_that_is_a_thousandth_off_on_replayed_rows(tmp_path):
    _, verdict = small(tmp_path, "scaled", "other data")
    (finding,) = verdict["findings"]
    assert (finding["name"], finding["factor"]) == ("0.weight", pytest.approx(1.001))


def test_a_round_of_confirmation_has_other_numbers_and_keeps_only_the_suspects(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SMALL)
    monkeypatch.chdir(tmp_path)
    # The launcher adopts orphans and ends its descendants, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        kept, distance = pool.submit(confirming_gradients).result()
    assert (kept, 1e-5 < distance < 1e-2) == (["2.bias"], True)


def confirming_gradients():
    with open_launcher(print) as launcher:
        runner = Runner(AuditOptions(()), Recordings(launcher, 200, print, keeps_tensors=False))
        runner.begin(runner.run(First(command=(sys.executable, "train.py"), steps=2)))
        again = runner.rerun(
            runner.first, Confirm, "confirming", round=1, low_precision=False, only=frozenset({(2, "2.bias")})
        )
    own, first = (trace.ranks[0].at(2).gradients for trace in (again, runner.first))
    distance = torch.dist(own[-1].tensor.load(), first[-1].tensor.load()) / first[-1].tensor.load().norm()
    return [shard.key.name for shard in own if shard.is_kept], float(distance)


@pytest.mark.parametrize(
    ("mode", "kind", "words"),
    [
        ("raise", "error", "KeyError: 'planted'"),
        pytest.param("abort", "crash", "rank 0 died of SIGABRT", marks=pytest.mark.periodic),
        pytest.param("sleep", "hang", "in step 2", marks=pytest.mark.periodic),
        pytest.param("part", "mismatch", "no optimizer holds them", marks=pytest.mark.periodic),
    ],
)
def test_a_script_that_fails_gets_that_verdict(tmp_path, descendants, mode, kind, words):
    done, verdict = small(tmp_path, mode, None, "--timeout", 30 if mode == "sleep" else 200)
    assert (verdict["verdict"], verdict["ranks"], words in verdict["message"]) == (kind, [0], True), done.stdout
    assert ("the script's own words" in done.stdout) == (kind != "mismatch")
    assert descendants.left_after(1) == []


@pytest.mark.periodic
@pytest.mark.parametrize(("mode", "words"), [("exit", "status 3"), ("kill", "SIGKILL"), ("raise", "KeyError")])
def test_a_pipe_hides_no_failure(tmp_path, mode, words):
    (tmp_path / "train.py").write_text(SMALL)
    done, verdict = audit(tmp_path, "--", "sh", "-c", f"{shlex.quote(sys.executable)} train.py {mode} | cat")
    assert (done.returncode, words in verdict["message"]) == (1, True), done.stdout


@pytest.mark.periodic
def test_a_slow_compile_and_slow_steps_are_no_hang(tmp_path):
    done, _ = small(tmp_path, "slow", None, "--timeout=20", "--steps=4", "--skip=compile")
    assert done.returncode == 0, done.stdout + done.stderr


HANGING = """
import time, torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
time.sleep(600) if dist.get_rank() else dist.all_reduce(torch.ones(7))
"""


@pytest.mark.periodic
def test_a_hang_names_the_pending_collective(tmp_path):
    (tmp_path / "train.py").write_text(HANGING)
    _, verdict = audit(tmp_path, "--timeout=40", "--", *torchrun(), "--nproc-per-node=2", "train.py")
    assert "rank 0 is in all_reduce" in verdict["message"]
    assert "rank 1 never arrived" in verdict["message"]


@pytest.mark.parametrize(
    ("mode", "against", "words"),
    [
        ("no step", None, "ended before its first optimizer step"),
        ("missing import", None, "failed before it trained: ModuleNotFoundError"),
        pytest.param("", "renamed", "names of the trained parameters do not match", marks=pytest.mark.periodic),
    ],
)
def test_a_comparison_of_nothing_is_no_pass(tmp_path, mode, against, words):
    done, _ = small(tmp_path, mode, against)
    assert (done.returncode, words in done.stderr) == (2, True), done.stdout + done.stderr


SPAWNING = """
import os, sys, time, torch

def train(rank):
    torch.ones(1, requires_grad=True).backward()
    if rank == 0:
        time.sleep(60)
    os._exit(7) if sys.argv[1] == "crash" else {}["planted"]

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.periodic
@pytest.mark.parametrize(
    ("kind", "words"),
    [("error", "KeyError: 'planted'"), ("crash", "rank 1 exited with status 7 before it had finished")],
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
