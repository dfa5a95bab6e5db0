"""Check what a compile test needs, so that a broken environment is not taken for a compiler bug."""

import importlib.metadata as metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from rankwise.internals.cuda import driver_works
from rankwise.ranks.machine import BackendPolicy
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import UsageError
from rankwise.runner.runner import open_pool

_MIN_SHARED_MEMORY = {"gloo": 32 << 20, "gloo-cuda": 32 << 20, "nccl": 1 << 30}
# These hold native libraries, which `import torch` loads.
_NOT_IMPORTED = ("nvidia", "cuda", "triton")
_IMPORT = "import importlib, sys; importlib.import_module(sys.argv[1])"


@dataclass(frozen=True)
class Diagnosis:
    """One line of the report: what was checked, what was found, and how to fix it."""

    subject: str
    found: str
    # None if all is well.
    fix: str | None = None


def examine(policy: BackendPolicy) -> Iterator[Diagnosis]:
    """Run the checks. It stops at a problem that would make all later ones fail."""
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        yield Diagnosis("torch", "is not installed", "pip install torch")
        return
    problems = [*_versions(torch), *_requirements(torch)]
    yield from problems
    yield _compiler()
    if any(diagnosis.fix for diagnosis in problems):
        return  # All the rest would fail too, and blame the compiler.
    try:
        import torch as imported
    except Exception as error:
        yield Diagnosis(
            "torch", f"fails to import: {type(error).__name__}: {error}", _reinstall(f"torch=={torch.version}")
        )
        return
    if not imported.distributed.is_available():
        yield Diagnosis("torch", "was built without torch.distributed", "install a build with USE_DISTRIBUTED=1")
        return
    yield from _ranks(policy)


def _reinstall(requirement: str) -> str:
    return f"pip install --force-reinstall --no-deps {shlex.quote(requirement)}"


def _python_mismatch(distribution: metadata.Distribution) -> str | None:
    wanted = SpecifierSet(",".join(distribution.metadata.get_all("Requires-Python") or ()))
    python = platform.python_version()
    return None if wanted.contains(python, prereleases=True) else f"needs Python {wanted}, but this is {python}"


def _versions(torch: metadata.Distribution) -> Iterator[Diagnosis]:
    if not SpecifierSet(">=2.9.0.dev0").contains(torch.version, prereleases=True):
        yield Diagnosis("torch", f"{torch.version} is too old", "pip install 'torch>=2.11'")
    elif mismatch := _python_mismatch(torch):
        yield Diagnosis("torch", f"{torch.version} {mismatch}", _reinstall("torch"))
    else:
        yield Diagnosis("versions", f"torch {torch.version} on Python {platform.python_version()}")


def _requirements(torch: metadata.Distribution) -> Iterator[Diagnosis]:
    """Check torch's requirements, and theirs. Each is imported in a process of its own."""
    pending = list(torch.requires or ())
    seen = set()
    imports = {}
    problems = []
    while pending:
        wanted = Requirement(pending.pop())
        if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        seen.add(wanted.name)
        fix = _reinstall(f"{wanted.name}{wanted.specifier}")
        try:
            installed = metadata.distribution(wanted.name)
        except metadata.PackageNotFoundError:
            problems.append(Diagnosis(wanted.name, "is not installed, but torch needs it", fix))
            continue
        pending += installed.requires or ()
        if not wanted.specifier.contains(installed.version, prereleases=True):
            problems.append(Diagnosis(wanted.name, f"is {installed.version}, but {wanted.specifier} is needed", fix))
        elif mismatch := _python_mismatch(installed):
            problems.append(Diagnosis(wanted.name, f"{installed.version} {mismatch}", fix))
        elif not wanted.name.startswith(_NOT_IMPORTED) and (module := _module_of(wanted.name, installed)):
            command = [sys.executable, "-P", "-c", _IMPORT, module]
            imports[wanted.name, fix] = subprocess.Popen(command, stderr=subprocess.PIPE, errors="replace")
    for (name, fix), process in imports.items():
        error_line = process.communicate()[1].strip().rpartition("\n")[2]
        if process.returncode:
            problems.append(Diagnosis(name, f"fails to import: {error_line}", f"{fix}, or remove what shadows it"))
    yield from problems or [Diagnosis("requirements", f"all {len(seen)} are installed, and meant for this Python")]


def _module_of(name: str, installed: metadata.Distribution) -> str | None:
    module = name.lower().replace("-", "_")
    tops = {file.parts[0].removesuffix(".py") for file in installed.files or ()}
    return module if module in tops or not tops else None


def _compiler() -> Diagnosis:
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        return Diagnosis("C++ compiler", f"{compiler} was not found", "install g++, or set CXX to a C++ compiler")
    command = [compiler, "-std=c++17", "-fsyntax-only", "-I", sysconfig.get_path("include"), "-x", "c++", "-"]
    built = subprocess.run(command, input="#include <Python.h>\n#include <vector>\n", capture_output=True, text=True)
    if built.returncode:
        headers = "Python.h" in built.stderr
        fix = "install Python's headers (python3-dev)" if headers else "set CXX to a working C++17 compiler"
        return Diagnosis("C++ compiler", f"{compiler} fails: {built.stderr.strip().partition(chr(10))[0]}", fix)
    return Diagnosis("C++ compiler", compiler)


def _ranks(policy: BackendPolicy) -> Iterator[Diagnosis]:
    import torch as imported

    with open_pool(policy, None) as pool, tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
        try:
            backend, why = pool.backend_for(2)
        except UsageError as error:
            yield Diagnosis("GPUs and NCCL", str(error), "check the driver, CUDA_VISIBLE_DEVICES and torch's build")
            return
        if imported.cuda.device_count() and not driver_works():
            why += f"; the driver lists a GPU, but cannot run CUDA {imported.version.cuda}"
        yield Diagnosis("GPUs and NCCL", f"two ranks use {backend} ({why})")
        yield _triton(needed=backend != "gloo")
        yield _shared_memory(_MIN_SHARED_MEMORY[backend])
        job_result = pool.run(_test_rank, 2, Path(folder), timeout=60, warm=["compile"])
    faults = job_result.failures
    steps = min(len(log.messages) for log in job_result.logs)
    error_line = faults[0].summary.strip().splitlines()[0] if faults else ""
    if not steps:
        yield Diagnosis(
            "two-rank collective", error_line, "check the loopback interface, and GLOO_* and NCCL_* variables"
        )
        return
    yield Diagnosis("two-rank collective", "all_reduce gives the right sum")
    fix = "unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or reinstall torch" if faults else None
    yield Diagnosis("compiled backward", error_line or "matches eager (aot_eager_decomp_partition)", fix)


def _triton(needed: bool) -> Diagnosis:
    if not needed:
        return Diagnosis("Triton", "not needed on the CPU")
    imported = subprocess.run([sys.executable, "-P", "-c", _IMPORT, "triton"], capture_output=True, text=True)
    if imported.returncode:
        return Diagnosis("Triton", f"fails to import: {imported.stderr.strip().splitlines()[-1]}", _reinstall("triton"))
    return Diagnosis("Triton", "imports")


def _shared_memory(needed: int) -> Diagnosis:
    if sys.platform != "linux":
        return Diagnosis("shared memory", "not limited on this system")
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    fix = f"give /dev/shm at least {needed >> 20} MiB (docker run --shm-size=8g)" if free < needed else None
    return Diagnosis("shared memory", f"{free >> 20} MiB free in /dev/shm", fix)


def _test_rank(context: RankContext) -> None:
    """The ranks' task: a collective and a compiled backward. Inductor's first build would take too long."""
    import torch
    import torch.distributed as dist

    from rankwise.internals.dynamo import watching_graphs

    context.init_process_group()
    total = torch.full((4,), context.config.rank + 1.0, device=context.device)
    dist.all_reduce(total)
    if total.tolist() != [3.0] * 4:
        raise RuntimeError(f"all_reduce gave {total.tolist()}")
    context.send("collective")

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).tanh().sum()

    executed = []
    compiled = torch.compile(function, backend="aot_eager_decomp_partition")
    x = torch.randn(4, 4, device=context.device, requires_grad=True)
    with watching_graphs(lambda graph: None, lambda graph, _: executed.append(graph)):
        gradients = [torch.autograd.grad(run(x), x) for run in (compiled, function)]
    if not executed:
        raise RuntimeError("torch.compile ran the function in eager")
    torch.testing.assert_close(*gradients)
