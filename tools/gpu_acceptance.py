"""The acceptance run for a machine with a GPU. It needs no install and no network, and takes under ten minutes.

python tools/gpu_acceptance.py [--rehearse] [--out FOLDER]

Exit status: 0 if every step passed, 1 if one failed or was not reached, 2 if there is no GPU.
"""

import argparse
import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "harness"))

from rankwise.ranks.machine import Machine  # noqa: E402
from rankwise.records.result_log import ResultLog  # noqa: E402
from rankwise.records.results import Result, read_results  # noqa: E402
from rankwise.records.signature import signature  # noqa: E402
from rankwise.records.verdict import SIMULATED  # noqa: E402

BUDGET_SECONDS, RANKS = 570, 4
# Each step gets this besides its own limit. Where torch has no bytecode, ranks need 20 s to join.
START_SECONDS = 30
# The limits suit a GPU machine. A rehearsal may share two cores with other work.
REHEARSAL_SLACK = 10
ACCEPTANCE = "tests/gpu/test_acceptance.py::"
HEADLINE = "tests/distributed/test_dtensor_compile.py::TestDTensorCompileE2E::test_2d_fsdp_tp_ac_compile"


@dataclass(frozen=True)
class Step:
    name: str
    arguments: Sequence[str]
    seconds: float


@dataclass(frozen=True)
class Way:
    """A way to put ranks on this machine."""

    name: str
    backend: str
    shares: bool = False
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        return [f"--ranks-backend={self.backend}", *(["--ranks-share-gpus"] if self.shares else [])]


NCCL = Way("NCCL", "nccl")
SHARED = (
    Way("NCCL on shared GPUs, by host ids", "nccl", True, {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}),
    Way("NCCL on shared GPUs, by NCCL_MULTI_RANK_GPU_ENABLE", "nccl", True, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}),
)
GLOO_ON_GPUS = Way("Gloo on CUDA tensors", "gloo-cuda")
REHEARSAL = Way("Gloo on the CPU", "gloo")

ON_ONE, ON_FOUR = (Step(f"all-reduce on {n}", [f"{ACCEPTANCE}test_all_reduce[{n}]"], 50) for n in ("one", "four"))
LATER_STEPS = (
    Step("a mesh after a group of some ranks", [f"{ACCEPTANCE}test_a_mesh_after_a_group_of_some_ranks"], 50),
    Step("headline test, aot_eager", [HEADLINE, "-k", "aot_eager"], 120),
    Step("rank faults", [f"{ACCEPTANCE}test_rank_faults"], 100),
    Step("check in bfloat16 with steps", [f"{ACCEPTANCE}test_check_in_bfloat16_with_steps"], 70),
    Step("a planted wrong gradient", [f"{ACCEPTANCE}test_a_planted_gradient_is_caught"], 50),
    Step("steps and dropout on the device", [f"{ACCEPTANCE}test_a_model_built_on_the_device_with_dropout"], 50),
    Step("ops with indices", [f"{ACCEPTANCE}test_ops_outlives_indices_that_are_out_of_range"], 70),
    Step("audit", [f"{ACCEPTANCE}test_audit_tells_a_healthy_script_from_a_faulty_one"], 100),
    # The longest comes last, so that a slow machine loses no other step to the limit of the whole run.
    Step("headline test, Inductor", [HEADLINE, "-k", "inductor"], 220),
)


class Acceptance:
    def __init__(self, results: ResultLog, log: TextIO, scratch: Path, slack: int = 1) -> None:
        self.results, self.log, self.scratch, self.slack = results, log, scratch, slack
        self.deadline = time.monotonic() + BUDGET_SECONDS * slack
        self.failures = 0
        # pytest finds the plugin by its entry point, which this declares without an install.
        (metadata := scratch / "rankwise-0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: rankwise\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text("[pytest11]\nrankwise = rankwise.plugin\n")
        paths = [str(ROOT / "harness"), str(scratch), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.environment.setdefault("NCCL_DEBUG", "WARN")
        for steering in ("PYTEST_ADDOPTS", "DISABLED_TESTS_FILE"):
            self.environment.pop(steering, None)

    def say(self, text: str) -> None:
        for stream in (sys.stdout, self.log):
            print(text, file=stream, flush=True)

    def run(self, ways: Sequence[Way], fallback: Way | None) -> None:
        """On the first of `ways` that works. Only where there is a `fallback` may a way be refused."""
        doctor = self.command(["rankwise", "doctor", *(ways[0].flags if fallback is None else [])], ways[0], 60)
        self.record("doctor", [self.result("doctor", doctor)])
        working = [way for way in ways if self.all_reduce_works(way, may_refuse=fallback is not None)]
        if fallback:
            self.record("all-reduce on one rank, NCCL", self.pytest(ON_ONE, NCCL))
        if fallback and not working:
            self.say(f"NCCL refuses to share a GPU, so it has run on one rank only. The rest uses {fallback.name}.")
            self.record(f"{ON_FOUR.name}, {fallback.name}", self.pytest(ON_FOUR, fallback))
        way = working[0] if working else fallback or ways[0]
        for left, step in zip(range(len(LATER_STEPS), 0, -1), LATER_STEPS, strict=True):
            self.record(f"{step.name}, {way.name}", self.pytest(step, way), remaining=left - 1)

    def all_reduce_works(self, way: Way, may_refuse: bool) -> bool:
        results = [replace(result, test=f"{result.test} ({way.name})") for result in self.pytest(ON_FOUR, way)]
        works = all(result.outcome == "passed" for result in results)
        if may_refuse and not works and not any("wrong sum" in result.message for result in results):
            results = [replace(result, outcome="skipped") for result in results]
        self.record(f"{ON_FOUR.name}, {way.name}", results)
        return works

    def command(self, arguments: list[str], way: Way, seconds: float) -> str | None:
        """Run a module with its output in the log. Returns what went wrong, if anything."""
        seconds = min((START_SECONDS + seconds) * self.slack, self.deadline - time.monotonic())
        if seconds < 1:
            return f"not run: the {BUDGET_SECONDS * self.slack} s were used up"
        print(f"\n$ python -m {shlex.join(arguments)}", file=self.log, flush=True)
        environment = self.environment | way.environment
        try:
            done = subprocess.run(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=environment,
                stdout=self.log,
                stderr=self.log,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        return f"exit status {done.returncode}; see the log" if done.returncode else None

    def pytest(self, step: Step, way: Way) -> list[Result]:
        file = Path(tempfile.mkdtemp(dir=self.scratch), "results.jsonl")
        # A hang must be explained by rankwise, before the step's own limit cuts it off.
        timeout = step.seconds * self.slack // 2
        options = ["-m", "not periodic", "-p", "no:cacheprovider", f"--ranks-timeout={timeout}", "-v"]
        trouble = self.command(
            ["pytest", *step.arguments, *options, *way.flags, f"--ranks-results={file}"], way, step.seconds
        )
        results = [result for result in read_results(file) if not result.is_placeholder] if file.exists() else []
        backends = (None, SIMULATED, way.backend)
        if any(result.outcome == "skipped" or result.backend not in backends for result in results):
            trouble = f"a test was skipped, or did not use {way.name}"
        if not results or (trouble and not any(result.failed and not result.remaining for result in results)):
            results.append(self.result(step.name, trouble or "no test ran"))
        return results

    def result(self, name: str, trouble: str | None) -> Result:
        outcome = "error" if trouble else "passed"
        cause = signature(trouble) if trouble else None
        return Result(f"test-gpu::{name}", outcome, self.results.torch, "", signature=cause, message=trouble or "")

    def record(self, title: str, results: list[Result], remaining: int = len(LATER_STEPS)) -> None:
        for result in results:
            self.results.append(replace(result, run=self.results.run, remaining=remaining))
        bad = [result for result in results if result.failed]
        refused = [result for result in results if result.outcome == "skipped"]
        self.failures += bool(bad)
        expected = sum(result.outcome == "xfailed" for result in results)
        known = f" ({expected} of {len(results)} are expected failures)" if expected else ""
        self.say(f"{'FAILED' if bad else 'refused' if refused else 'ok':<8}{title}{known}")
        for result in bad or refused:
            self.say(f"        {result.test.rpartition('::')[2]}: {result.signature}")


def versions() -> Iterator[str]:
    import torch

    yield f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python {platform.python_version()}"
    if torch.distributed.is_nccl_available():
        yield f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            yield f"GPU, driver: {line}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps with Gloo on the CPU")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the results and the log")
    arguments = parser.parse_args()
    stem = arguments.out.absolute() / ("gpu-rehearsal" if arguments.rehearse else "gpu")
    results_file, log_file = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
    for earlier in (results_file, log_file):
        earlier.unlink(missing_ok=True)
    gpus = Machine.detect().gpus
    if not (gpus or arguments.rehearse):
        print("test-gpu: torch can use no GPU here; ARGS=--rehearse runs the same steps on the CPU", file=sys.stderr)
        return 2
    import torch

    results = ResultLog(results_file, False, str(torch.__version__))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-")))
        log = stack.enter_context(log_file.open("a", encoding="utf-8"))
        acceptance = Acceptance(results, log, scratch, REHEARSAL_SLACK if arguments.rehearse else 1)
        for line in versions():
            acceptance.say(line)
        if arguments.rehearse:
            acceptance.run([REHEARSAL], None)
        elif gpus >= RANKS:
            acceptance.run([NCCL], None)
        else:
            acceptance.run(SHARED, GLOO_ON_GPUS)
        kind = "rehearsal, with no GPU" if arguments.rehearse else f"on {gpus} GPU{'s' if gpus > 1 else ''}"
        acceptance.say(f"{kind}: {acceptance.failures} steps failed; see {results_file} and {log_file}")
    return int(acceptance.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
