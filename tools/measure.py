"""Run a command for a benchmark, and measure its time and its memory."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def own_memory(process: psutil.Process) -> int:
    """Its share of the pages that no file backs. The kernel can drop the others at any time."""
    fields = dict(line.split()[:2] for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
    return 1024 * (int(fields.get("Pss_Anon:", 0)) + int(fields.get("Pss_Shmem:", 0)))


def run(
    command: str, files: dict[str, str] | None = None, status: int = 0, memory: bool = False
) -> tuple[float, float, str]:
    """Run `python -m command` with cold caches: its seconds, the peak MiB (PSS) of its processes, and its output."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        variables = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with Path(folder, "log").open("w+") as log:
            start, peak = time.perf_counter(), 0
            arguments = [sys.executable, "-m", *shlex.split(command)]
            process = subprocess.Popen(arguments, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
            while memory and process.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    top = psutil.Process(process.pid)
                    peak = max(peak, sum(own_memory(each) for each in (top, *top.children(recursive=True))))
                time.sleep(0.5)
            process.wait()
            seconds = time.perf_counter() - start
            log.seek(0)
            output = log.read()
    if process.returncode != status:
        sys.exit(f"{command} ended with status {process.returncode}:\n{output[-2000:]}")
    return seconds, peak / 2**20, output
