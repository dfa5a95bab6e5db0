"""The benchmarks of `rankwise audit`. benchmark.py runs them."""

import contextlib
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import run

from rankwise.sandbox.client import open_sandbox

TESTS = Path(__file__).parents[1] / "tests"
SCRIPTS = TESTS / "harness" / "audit" / "scripts"
PYTHON = shlex.quote(sys.executable)
ON_TWO_RANKS = f"{PYTHON} {TESTS}/support/torchrun_on_loopback.py --master-port 29611 --nproc-per-node 2"
IMAGES = """
import torch
from torch import nn

class Images(torch.utils.data.Dataset):
    def __len__(self): return 64 * 12
    def __getitem__(self, index): return torch.rand(3, 224, 224), index % 10

layers = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.GELU()) for a, b in ((3, 32), (32, 64), (64, 128), (128, 256))]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for images, labels in torch.utils.data.DataLoader(Images(), 64):
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SHORTCUTS = "from rankwise.sandbox.shortcuts import take_shortcuts\ntake_shortcuts()"
# Each of these has a file in private from its first line on, which makes the sandbox look at every path.
SMALL_LAUNCH = """
log = open("train.log", "a")
import os, torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(50):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
dist.barrier()
os._exit(0)  # Gloo may abort as Python shuts down.
"""
SMALL_FILES = """
log = open("train.log", "a")
import glob, torch

class Files(torch.utils.data.Dataset):
    names = glob.glob("data/*")
    def __len__(self): return len(self.names)
    def __getitem__(self, index):
        return torch.frombuffer(bytearray(open(self.names[index], "rb").read()), dtype=torch.uint8)

model = torch.nn.Linear(1024, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
for rows in torch.utils.data.DataLoader(Files(), 100):
    model(rows.float()).sum().backward()
    optimizer.step()
"""
LARGE_SAVE = """
import torch

torch.save([torch.ones(25_000_000) for _ in range(100)], "last.pt")
"""


@dataclass(frozen=True)
class Audited:
    seconds: float
    memory: float
    disk_bytes: int
    runs: list[dict[str, Any]]

    @property
    def seconds_outside_runs(self) -> float:
        """For starting, and for judging."""
        return self.seconds - sum(float(each["seconds"]) for each in self.runs)


def alone(command: str, files: dict[str, str] | None = None) -> tuple[float, float]:
    """A script's seconds and its peak memory without an audit."""
    statement = f"import os; assert os.system({command!r}) == 0"
    seconds, memory, _ = run(f"timeit -n1 -r1 {shlex.quote(statement)}", files, memory=True)
    return seconds, memory


def audited(arguments: str, files: dict[str, str] | None = None) -> Audited:
    with tempfile.TemporaryDirectory() as folder:
        sizes, is_over = [0], threading.Event()

        def watch_the_disk() -> None:
            while not is_over.wait(1):
                with contextlib.suppress(OSError):
                    sizes.append(sum(file.stat().st_size for file in Path(folder).rglob("*")))

        threading.Thread(target=watch_the_disk, daemon=True).start()
        os.environ["TMPDIR"] = folder
        try:
            seconds, memory, _ = run(f"rankwise audit --json {folder}/verdict.json {arguments}", files, memory=True)
        finally:
            del os.environ["TMPDIR"]
            is_over.set()
        return Audited(seconds, memory, max(sizes), json.loads(Path(folder, "verdict.json").read_text())["runs"])


def _large_audit(blocks: int, rows: int) -> None:
    """Its runs end with the third step, so the script is asked for three."""
    parameters = blocks * 8 * 1024**2
    training = f"{PYTHON} {SCRIPTS}/layouts.py --width 1024 --blocks {blocks} --rows {rows} --steps 3"
    command = f"{training} --layout fsdp2 --ranks 2 --checkpoint"
    seconds, memory = alone(command)
    result = audited(f"-- {command}")
    print(f"{parameters / 1e6:.0f}M parameters, {rows} rows: the script takes {seconds:.0f} s and {memory:.0f} MiB")
    print(*(f"  {each['name']}: {each['seconds'] / seconds:.2f}× its time" for each in result.runs), sep="\n")
    print(f"  whole audit: {result.seconds / seconds:.2f}× its time, {result.memory / memory:.2f}× its memory")
    print(f"  {result.disk_bytes / parameters:.0f} bytes a parameter on disk")
    print(f"  outside the runs: {result.seconds_outside_runs / parameters * 1e8:.1f} s for each 100M parameters")


def audit() -> None:
    _large_audit(blocks=12, rows=1024)


def audit_500m() -> None:
    _large_audit(blocks=60, rows=256)


def audit_against() -> None:
    """With replicas and a reference, which rounds differently. That takes the most disk, and all of the judge."""
    parameters = 12 * 8 * 1024**2
    training = f"{PYTHON} {SCRIPTS}/layouts.py --width 1024 --blocks 12 --rows 32 --optimizer sgd"
    result = audited(f"--against {shlex.quote(training)} -- {training} --layout ddp --ranks 2")
    comparisons = sum(each["name"] in ("against", "weights nudged", "against, confirming") for each in result.runs)
    print(f"101M parameters under DDP, against one process: {len(result.runs)} runs in {result.seconds:.0f} s")
    print(f"  {result.disk_bytes / parameters:.0f} bytes a parameter on disk")
    print(f"  outside the runs: {result.seconds_outside_runs / comparisons:.1f} s for each comparison of 3 steps")

    import torch

    from rankwise.judge.nudge import nudged

    weight, started = torch.randn(4096, 1024), time.perf_counter()
    for _ in range(parameters // weight.numel()):
        nudged(weight, 1, low_precision=False)
    print(f"  nudging the weights once: {time.perf_counter() - started:.1f} s")


def audit_overheads() -> None:
    script = f"{PYTHON} {SCRIPTS}/loops.py"
    for what, ordinary, special in (
        ("one optimizer for each of 300 tensors", "--layers 148 --mistake sgd", "--layers 148 --mistake in-backward"),
        ("a batch of 100,000 rows", "", "--batch 100000"),
    ):
        usual, seconds = (audited(f"-- {script} {flags}").seconds for flags in (ordinary, special))
        print(f"{what}: {seconds:.1f} s, {seconds / usual:.2f}× the ordinary case")


def audit_rows() -> None:
    files = {"train.py": IMAGES}
    seconds, _ = alone(f"{PYTHON} train.py", files)
    (recorded,) = audited(f"-- {PYTHON} train.py", files).runs
    print(f"12 steps of 64 images: {seconds:.1f} s alone, and {recorded['seconds'] / seconds:.2f}× that when recorded")


def audit_resume() -> None:
    """With dropout and an epoch that must be cut, which each take one more run."""
    script = f"{SCRIPTS}/saves.py torch dropout"
    command = f"env ROWS=484 {ON_TWO_RANKS} {script}"
    seconds, _ = alone(command)
    result = audited(f"--against {shlex.quote(f'env ROWS=484 {PYTHON} {script}')} -- {command}")
    print(f"with --against and a resume: {len(result.runs)} runs, {result.seconds / seconds:.1f}× one launch")


def _in_and_out_of_the_sandbox(what: str, command: str, script: str, rounds: int = 9) -> None:
    """Medians, of launches in turns. Those in the sandbox include its start, and the removal of what they wrote."""
    Path("script.py").write_text(script)
    words, environment = [*shlex.split(command), "script.py"], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    outside, inside = [], []
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run(words, env=environment, check=True, capture_output=True)
        outside.append(time.perf_counter() - started)
        os.sync()
        started = time.perf_counter()
        with open_sandbox() as box:
            # As an audit's agent does.
            (box.records / "sitecustomize.py").write_text(SHORTCUTS)
            box.start(words, environment | {"PYTHONPATH": str(box.records)}, box.records / "log")
            while (status := box.poll()) is None:
                time.sleep(0.01)
            assert status == 0, (box.records / "log").read_text()
            box.end()
        inside.append(time.perf_counter() - started)
        os.sync()
    plain, boxed = statistics.median(outside), statistics.median(inside)
    print(f"{what}: {plain:.2f} s, and {boxed / plain:.2f}× that in the sandbox", flush=True)


def sandbox() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("data").mkdir()
        for number in range(10_000):
            Path("data", f"{number}.bin").write_bytes(os.urandom(1024))
        Path("train.log").write_text("an earlier run\n")
        _in_and_out_of_the_sandbox("a small launch on two ranks", ON_TWO_RANKS, SMALL_LAUNCH)
        _in_and_out_of_the_sandbox("training on 10,000 small files", PYTHON, SMALL_FILES)
        reads = "import glob\nopen('train.log', 'a')\nfor name in glob.glob('data/*'):\n    open(name, 'rb').read()"
        _in_and_out_of_the_sandbox("reading them and nothing else, without torch", PYTHON, reads)
        with open("last.pt", "wb") as file:
            file.writelines(itertools.repeat(os.urandom(10**7), 1000))
        _in_and_out_of_the_sandbox("overwriting a checkpoint of 10 GB", PYTHON, LARGE_SAVE, rounds=3)


PARTS: list[Callable[[], None]] = [
    audit,
    audit_500m,
    audit_against,
    audit_overheads,
    audit_rows,
    audit_resume,
    sandbox,
]
