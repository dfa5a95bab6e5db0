"""Build the pretend CUDA devices, and run tests on them.

python tests/device/run.py [--or-skip] [PYTEST_ARGS]

Where they cannot be built, it says why and exits 2, or 0 with --or-skip.
"""

import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from rankwise.system.atomic import replacing

HERE = Path(__file__).resolve().parent
SITE = HERE / "site"
SOURCE = SITE / "pretend_cuda" / "device.cpp"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "c++")
# It is written against the C++ interfaces of one release.
RELEASE = "2.13."
HEADLINE = "tests/distributed/test_dtensor_compile.py::TestDTensorCompileE2E::test_2d_fsdp_tp_ac_compile"
ACCEPTANCE = "tests/gpu/test_acceptance.py::"
# The tests from other folders that run here too.
BORROWED = (
    f"{HEADLINE}[aot_eager-fsdp1-auto-rows]",
    f"{HEADLINE}[aot_eager-fsdp2-on-rows]",
    f"{ACCEPTANCE}test_a_mesh_after_a_group_of_some_ranks",
    f"{ACCEPTANCE}test_a_model_built_on_the_device_with_dropout",
    f"{ACCEPTANCE}test_ops_outlives_indices_that_are_out_of_range",
    f"{ACCEPTANCE}test_audit_tells_a_healthy_script_from_a_faulty_one",
)


def unsupported_reason(build):
    version = build["__version__"]
    if build["cuda"] or build["hip"]:
        return f"torch {version} is built for GPUs, so the name `cuda` is taken; install a CPU build, or make test-gpu"
    if not version.startswith(RELEASE):
        return f"the pretend device is written for torch {RELEASE}*, and this is {version}"
    if sys.platform != "linux":
        return "the pretend device needs Linux"
    if not shutil.which(COMPILER):
        return f"there is no C++ compiler named {COMPILER}; set CXX"
    return None


def built_library(build):
    """It is kept in the environment, and built again when the source or torch changes."""
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {build['git_version']}".encode()).hexdigest()[:16]
    library = Path(sys.prefix, f"pretend_cuda-{key}.so")
    if not library.exists():
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include"]
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
        with replacing(library) as temporary:
            subprocess.run([COMPILER, *options, SOURCE, "-o", temporary, *linking], check=True)
    return library


def main(arguments):
    build = runpy.run_path(str(TORCH / "version.py"))
    if reason := unsupported_reason(build):
        print(f"test-device cannot run: {reason}", file=sys.stderr)
        return 0 if "--or-skip" in arguments else 2
    os.environ["PRETEND_CUDA_LIBRARY"] = str(built_library(build))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    options = ["-m", "not periodic", "--ranks-backend=gloo-cuda", *(each for each in arguments if each != "--or-skip")]
    os.chdir(HERE.parents[1])
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "tests/device", *BORROWED, *options])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
