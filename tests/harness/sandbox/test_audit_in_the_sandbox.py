"""`rankwise audit` itself, beside a finished run's files."""

import json
import os
import select
import shlex
import site
import sys
import venv

import pytest

from commands import RANKWISE, ROOT, assert_refused, rankwise

TRAIN = """
import os, socket, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

mode, rank = sys.argv[1], int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = net = torch.nn.Linear(4, 2)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = None if mode == "no optimizer" else torch.optim.SGD(net.parameters(), 0.1)
if mode == "saves" and rank == 0:
    open("run.lock", "x").close()  # This stops a resumed run before it reads its save.
    assert open("last.pt").read() == "the real last.pt\\n"
rows = torch.utils.data.DataLoader(torch.ones(4000, 4), 2, num_workers=int(mode == "saves"))
for step, x in enumerate(rows):
    model(x).sum().backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    if mode == "saves":
        dcp.save(net.state_dict(), checkpoint_id="out")
    if mode == "saves" and rank == 0:
        torch.save(net.state_dict(), "last.pt")
        save_file(net.state_dict(), "best.pt")
    if mode == "uploads":
        socket.create_connection(("127.0.0.1", int(os.environ["STORE"]))).send(b"weights")
    if mode == "hangs":
        torch.save(net.state_dict(), "last.pt")
        os.read(os.pipe()[0], 1)
os.makedirs("__pycache__/trained to the end")
"""


def audit(project, *arguments):
    (project.folder / "train.py").write_text(TRAIN)
    before, file = project.state(), project.root.parent / "verdict.json"
    run = project.popen([*RANKWISE, "audit", f"--json={file}", "--steps=3", *map(str, arguments)])
    output = "".join(run.communicate(timeout=600))
    assert project.state() == before
    return run.returncode, output, json.loads(file.read_text()) if file.exists() else None


def test_a_script_that_saves_and_takes_a_lock_passes_and_leaves_nothing(project):
    against = f"{project.python} train.py saves"
    command = [sys.executable, ROOT / "tests/support/fork_ranks.py", 2, "train.py", "saves"]
    project.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    status, output, verdict = audit(project, "--against", against, "--", *command)
    assert status == 0, output
    assert verdict["files"] == [
        "best.pt",
        "last.pt",
        "out/.metadata",
        "out/__0_0.distcp",
        "out/__1_0.distcp",
        "run.lock",
    ]
    assert "stopped after a save" in [run["name"] for run in verdict["runs"]]


@pytest.mark.periodic
def test_a_hang_leaves_nothing(project):
    _, _, verdict = audit(project, "--timeout=30", "--", sys.executable, "train.py", "hangs")
    assert (verdict["verdict"], verdict["files"]) == ("hang", ["last.pt"])


def test_a_script_with_a_python_path_of_its_own_is_audited(project):
    status, output, _ = audit(project, "--", "sh", "-c", f"PYTHONPATH=. {project.python} train.py plain")
    assert status == 0, output


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("{python} train.py 'no optimizer'", "ran backward 50 times and made no torch optimizer"),
        ("PYTHONPATH=. {other} train.py plain", "the command replaces PYTHONPATH"),
        pytest.param("env -i {python} train.py plain", "clears the environment", marks=pytest.mark.periodic),
        pytest.param("{other} -I train.py plain", "started with -I", marks=pytest.mark.periodic),
    ],
)
def test_a_script_that_cannot_be_followed_is_stopped_early(project, tmp_path, command, cause):
    venv.create(tmp_path / "without rankwise", symlinks=True)
    (packages,) = (tmp_path / "without rankwise").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    other = shlex.quote(str(tmp_path / "without rankwise/bin/python"))
    status, output, _ = audit(project, "--", "sh", "-c", command.format(python=project.python, other=other))
    assert (status, cause in output) == (2, True), output


@pytest.mark.parametrize("allowed", [False, True])
def test_an_upload_needs_the_option(project, server, allowed):
    project.environment["STORE"] = str(server.getsockname()[1])
    status, output, verdict = audit(
        project, *["--allow-network"] * allowed, "--", sys.executable, "train.py", "uploads"
    )
    if allowed:
        assert (status, "uploads and deletions were real" in output) == (0, True), output
        assert "--allow-network" in verdict["notes"][-1]
        assert server.accept()[0].recv(9) == b"weights"
    else:
        advice = output.splitlines()[-1]
        assert (status, f"127.0.0.1:{project.environment['STORE']}" in advice) == (2, True), output
        assert advice.index("local folder") < advice.index("--allow-network")
        assert select.select([server], [], [], 0)[0] == []


def test_srun_is_refused_before_anything_runs():
    assert_refused(rankwise("audit", "--against", "srun python a.py", "--", "false"), "inside the allocation")


@pytest.mark.parametrize("content", ["print('training')\n", '{"schema": 1, "lr": 0.1}', "{'lr': 0.1}"])
@pytest.mark.parametrize(
    "command",
    [
        "audit --json {} -- python {}",
        "check builtin:mlp --steps 1 --plot={}",
        "explain builtin:mlp --repro {}",
        "explain builtin:mlp --report {}",
        "report results.jsonl --html {}",
        "sweep builtin:mlp --results {}",
        "disabled import issue.txt --list {}",
    ],
)
def test_no_output_option_overwrites_another_file(tmp_path, command, content):
    (tmp_path / "mine.png").write_text(content)
    (tmp_path / "issue.txt").write_text("DISABLED test_a (__main__.A) #1\nPlatforms: linux\n")
    assert_refused(rankwise(*command.replace("{}", "mine.png").split(), cwd=tmp_path), "mine.png")
    assert (tmp_path / "mine.png").read_text() == content
