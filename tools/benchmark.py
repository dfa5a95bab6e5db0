"""The figures of docs/figures.md. Run it on an idle machine.

python tools/benchmark.py [NAME...], where a name is one of the functions at the end of this file, such as many-ranks
"""

import json
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import benchmark_audit
import benchmark_scale
from measure import run

import rankwise
from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.families import drawn_programs
from rankwise.operators.options import OpsOptions
from rankwise.operators.programs import Programs
from rankwise.ranks.machine import BackendPolicy
from rankwise.records.mesh import MeshShape
from rankwise.revisions.overlay import make_overlay
from rankwise.runner.runner import open_pool

CASES = Path(__file__).parents[1] / "tests" / "harness" / "cases"
BODIES = """
import torch, torch.distributed as dist

def collective(index):
    value = torch.full((8,), float(index))
    dist.all_reduce(value)
    assert value.sum() == 8 * index * dist.get_world_size()

def compiled(index):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from rankwise.models.mlp import WIDTH, MLPBlock

    torch.compiler.reset()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    block = parallelize_module(MLPBlock(16 + 2 * index), mesh["tp"], plan)
    model = fully_shard(torch.compile(checkpoint_wrapper(block), backend="aot_eager", dynamic=True), mesh=mesh["dp"])
    for rows in (14, 22):
        model(torch.ones(rows, WIDTH)).sum().backward()
"""
HARNESSES = {
    "rankwise": "import pytest\n@pytest.mark.ranks(4)\nclass Test:\n    def go(self, i): bodies.BODY(i)\n",
    "MultiProcessTestCase": """
from torch.testing._internal.common_distributed import MultiProcessTestCase
class Test(MultiProcessTestCase):
    world_size = 4
    def setUp(self):
        super().setUp()
        self._spawn_processes()
    def go(self, i):
        bodies.dist.init_process_group("gloo", f"file://{self.file_name}", world_size=4, rank=self.rank)
        bodies.BODY(i)
        bodies.dist.barrier()
""",
    "MultiProcContinuousTest": """
from torch.testing._internal.common_distributed import MultiProcContinuousTest
class Test(MultiProcContinuousTest):
    world_size = 4
    backend_str = classmethod(lambda cls: "gloo")
    def go(self, i): bodies.BODY(i)
""",
}
DTENSOR_CLASS = """
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

class Test(DTensorTestBase):
    world_size = 4
    def go(self, i):
        whole = torch.arange(8.0 * (i + 1)).view(8, -1)
        placed = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual((placed.T @ placed).full_tensor(), whole.T @ whole)
"""
GROWING_CASE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(BLOCKS))
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x

build = Net
inputs = lambda: [torch.randn(16, 512)]
"""
MLP_CASE = """
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = lambda: (nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.blocks = nn.ModuleList(nn.Sequential(*layers()) for _ in range(12))
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x

build = Net
inputs = lambda: [torch.randn(rows, WIDTH) for rows in (48, 64, 80)]
TP_PLAN = {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()}
"""


def harness() -> None:
    for body, count in (("collective", 12), ("compiled", 4)):
        compare_harnesses(body, count)


def many_tests() -> None:
    """Without MultiProcessTestCase, which would take a quarter of an hour."""
    compare_harnesses("collective", 100, without="MultiProcessTestCase")


def compare_harnesses(body: str, count: int, without: str = "") -> None:
    tests = "".join(f"    def test_{i}(self): self.go({i})\n" for i in range(count))
    seconds = {
        name: run("pytest", {"bodies.py": BODIES, "test_it.py": f"import bodies\n{text.replace('BODY', body)}{tests}"})[
            0
        ]
        for name, text in HARNESSES.items()
        if name != without
    }
    print(f"{count} × {body}:", *(f"{n} {s:.1f} s ({s / seconds['rankwise']:.1f}×)" for n, s in seconds.items()))


def adopt() -> None:
    tests = "".join(f"    @with_comms\n    def test_{i}(self): self.go({i})\n" for i in range(12))
    own, adopted = (run(f"pytest {flag}", {"test_it.py": DTENSOR_CLASS + tests})[0] for flag in ("", "--ranks-adopt"))
    print(f"12 × DTensorTestBase: {own:.1f} s, adopted {adopted:.1f} s ({own / adopted:.1f}×)")


def flat() -> None:
    test = """
import json, time, psutil, pytest, bodies
@pytest.mark.ranks(4)
@pytest.mark.parametrize("index", range(200))
def test_it(index, rank):
    bodies.collective(index)
    if rank == 0:
        print("SAMPLE", json.dumps([time.time(), psutil.Process().parent().memory_info().rss / 2**20]))
"""
    output = run("pytest -s", {"bodies.py": BODIES, "test_it.py": test})[2]
    samples = [json.loads(line.partition("SAMPLE")[2]) for line in output.splitlines() if "SAMPLE" in line]
    for last in (20, 200):
        pace = statistics.median(samples[i][0] - samples[i - 1][0] for i in range(last - 19, last))
        print(f"at test {last}: {1e3 * pace:.0f} ms a test, parent {samples[last - 1][1]:.1f} MiB (RSS)")


def many_ranks() -> None:
    test = (
        "import time, pytest, bodies\n@pytest.mark.ranks(32)\ndef test_it():\n    bodies.collective(1); time.sleep(4)"
    )
    print(f"32 ranks: {run('pytest', {'bodies.py': BODIES, 'test_it.py': test}, memory=True)[1]:.0f} MiB (PSS)")


def check() -> None:
    for case in (f"{CASES}/tp_mlp_flat.py --dynamic on", "hf:google-bert/bert-base-uncased --layers 2"):
        print(f"check {case}: {run(f'rankwise check {case} --backend aot_eager')[0]:.1f} s")


def second_launch() -> None:
    """Whole checks in turns, against the same with the search for a second launch switched off."""
    header = "import rankwise.parity.launches as own\nown.Launches.could_differ = lambda self: False\n"
    llama = (Path(rankwise.__file__).parent / "models" / "llama.py").read_text()
    # Under --compile-scope model, the embedding's offsets give the tp ranks different graphs.
    for flags in ("--backend inductor", "--backend inductor --compile-scope model --mesh tp=2", "--backend aot_eager"):
        command = f"rankwise check case.py --dynamic off --calls 1 --ac none {flags}"
        pairs = [[run(command, {"case.py": start + llama}) for start in (header, "")] for _ in range(3)]
        without, seconds = (statistics.median(pair[side][0] for pair in pairs) for side in range(2))
        launches = 2 if "second launch" in pairs[0][1][2] else 1
        print(f"llama {flags}: {without:.1f} s, and {seconds / without:.2f}× that with {launches} launches", flush=True)


def check_cost() -> None:
    """What a check of 101M parameters costs beyond one of the same model at width 16, against the plain calls."""
    costs = []
    for width in (16, 1024):
        files = {"case.py": MLP_CASE.replace("WIDTH", str(width))}
        before = children_cpu_seconds()
        seconds, peak, _ = run("rankwise check case.py --mesh dp=2,tp=2 --backend aot_eager", files, memory=True)
        costs.append((seconds, children_cpu_seconds() - before, peak * 2**20))
    seconds, cpu_seconds, memory = (wide - narrow for narrow, wide in zip(*costs, strict=True))
    plain_seconds, parameters = plain_calls(files["case.py"])
    print(f"{parameters / 1e6:.0f}M parameters: the plain calls take {plain_seconds:.1f} s on one thread")
    print(f"  the check: {seconds:.0f} s more ({seconds / plain_seconds:.0f}×)")
    print(f"  its memory: {memory / parameters:.1f} bytes a parameter")
    print(f"  CPU time of all its processes: {cpu_seconds:.0f} s more ({cpu_seconds / plain_seconds:.0f}×)")


def usage_cost() -> None:
    """Whole checks in turns, against the same with nothing measured. CPU time is steadier than the clock's."""
    header = "import rankwise.parity.measuring as own\nown.Measurements.meter = lambda self: own.IDLE\n"
    for width, turns in ((16, 3), (1024, 1)):
        times = {header: 0.0, "": 0.0}
        for start in [header, ""] * turns:
            before = children_cpu_seconds()
            files = {"case.py": start + MLP_CASE.replace("WIDTH", str(width))}
            run("rankwise check case.py --mesh dp=2,tp=2 --backend aot_eager", files)
            times[start] += (children_cpu_seconds() - before) / turns
        print(f"width {width}: {times[header]:.1f} s of CPU, and {times[''] / times[header]:.2f}× that with its usage")


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def plain_calls(source: str) -> tuple[float, int]:
    """The CPU seconds of a warm forward and backward of a case's calls on one thread, and its parameters."""
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.py").write_text(source)
        case = runpy.run_path(f"{folder}/case.py")
    model = case["build"]()
    for _ in range(2):
        start = time.process_time()
        for call in case["inputs"]():
            model.zero_grad()
            model(call).sum().backward()
    return time.process_time() - start, sum(parameter.numel() for parameter in model.parameters())


def scaling() -> None:
    for blocks, steps in ((8, 2), (80, 2), (8, 20)):
        command = f"rankwise check case.py --mesh dp=2 --steps {steps} --backend aot_eager"
        seconds, peak, _ = run(command, {"case.py": GROWING_CASE.replace("BLOCKS", str(blocks))}, memory=True)
        print(f"{blocks * 513 * 512 / 1e6:.1f}M parameters, {steps} steps: {seconds:.1f} s, {peak:.0f} MiB (PSS)")


def real_model() -> None:
    command = (
        "rankwise check hf:HuggingFaceTB/SmolLM2-135M-Instruct --mesh dp=2 --compile-scope inner --backend aot_eager"
    )
    seconds, peak, _ = run(command, memory=True)
    print(f"all of SmolLM2-135M: {seconds:.0f} s, {peak:.0f} MiB (PSS)")


def explain() -> None:
    seconds, _, output = run(f"rankwise explain {CASES}/wrong_decomposition.py --ac none --dynamic off", status=1)
    print(f"explain wrong_decomposition.py: {seconds:.1f} s, {output.count('... trial')} trials")


def programs() -> None:
    """The whole command, and the part of it before the first failure is reduced."""
    count = 100
    command = [sys.executable, "-m", "rankwise", "ops", f"--programs={count}"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = {line.strip(): time.perf_counter() - start for line in process.stdout or ()}
    if process.returncode not in (0, 1):
        sys.exit("\n".join(lines))
    search, whole = lines[f"... program {count} of {count}"], time.perf_counter() - start
    print(f"{count} programs: {search:.0f} s ({count / search:.2f} a second), and {whole:.0f} s with their reduction")


def training_programs() -> None:
    """The uncompiled ones among the first 300, without the reduction of their failures."""
    options = OpsOptions(MeshShape.parse("tp=2"), 1, programs=300, family="training")
    source = Programs([each for each in drawn_programs(options).programs if not each.is_compiled], options)
    start = time.perf_counter()
    with open_pool(BackendPolicy("gloo"), None) as pool:
        count = len(source.run(Campaign(pool, source).driver)[0])
    seconds = time.perf_counter() - start
    print(f"{count} uncompiled training programs: {seconds:.0f} s ({count / seconds:.1f} a second)")


def report() -> None:
    def results(run: int) -> str:
        rows = (
            {"schema": 1, "test": f"test_a.py::test_{i}", "torch": "2.13.0", "run": str(run), "at": f"2026-01-0{run}"}
            | ({"outcome": "failed", "signature": f"cause {i % 7}"} if i % (50 + run) == 0 else {"outcome": "passed"})
            for i in range(100_000)
        )
        return "".join(json.dumps(row) + "\n" for row in rows)

    seconds = run("rankwise report new --against old --html page.html", {"old": results(1), "new": results(2)}, 1)[0]
    print(f"report of 100,000 results against 100,000, with HTML: {seconds:.1f} s")


def overlay() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        make_overlay(Path(folder), ["torch/fx/experimental/proxy_tensor.py", "torch/distributed/tensor/_api.py"])
        print(f"overlay: {time.perf_counter() - start:.3f} s")


def doctor() -> None:
    print(f"doctor: {run('rankwise doctor')[0]:.1f} s")


if __name__ == "__main__":
    parts: list[Callable[[], None]] = [
        harness,
        many_tests,
        adopt,
        flat,
        many_ranks,
        check,
        second_launch,
        check_cost,
        usage_cost,
        scaling,
        real_model,
        *benchmark_audit.PARTS,
        *benchmark_scale.PARTS,
        explain,
        programs,
        training_programs,
        report,
        overlay,
        doctor,
    ]
    named = {part.__name__.replace("_", "-"): part for part in parts}
    if not set(sys.argv[1:]) <= named.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or named:
        named[name]()
