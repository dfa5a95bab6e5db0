"""Run `rankwise` and torchrun as a user does."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
RANKWISE = [sys.executable, "-m", "rankwise"]


def rankwise(*arguments, hash_seed="0", **options):
    """With one hash seed a command needs one parent, which saves a third of a small check's time."""
    command, environment = [*RANKWISE, *map(str, arguments)], options.pop("env", os.environ)
    environment = {**environment, "PYTHONHASHSEED": hash_seed}
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment, **options)


def rankwise_in_process(*arguments, cwd="."):
    """As `rankwise`, for a command that starts no ranks. It spares the start of a Python."""
    from rankwise.cli.main import main

    words = ["rankwise", *map(str, arguments)]
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch("sys.argv", words),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return subprocess.CompletedProcess(words, stop.value.code, output.getvalue(), errors.getvalue())


def torchrun():
    """The start of a torchrun command, with a free port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [sys.executable, Path(__file__).with_name("torchrun_on_loopback.py"), f"--master-port={port}"]


def with_json(folder, command, *arguments, **options):
    """The finished process, and the JSON that it wrote."""
    file = folder / "result.json"
    done = rankwise(command, "--json", file, *arguments, **options)
    assert done.returncode in (0, 1), done.stderr
    return done, json.loads(file.read_text())


def assert_refused(done, text):
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("...")]
    assert (done.returncode, len(complaints)) == (2, 1), done.stderr
    assert text in complaints[0]


def two_nodes(*arguments, disks=None):
    """Run a module under two torchrun agents on loopback; give each one's exit status and output."""
    launch = [*torchrun(), "--nnodes=2", "--nproc-per-node=2"]

    def node(number):
        command = [*launch, f"--node-rank={number}", "-m", *arguments]
        if not disks:
            return subprocess.run(command, capture_output=True, text=True, timeout=200)
        # One path, which leads each node to a folder of its own.
        (disks / str(number) / "scratch").mkdir(parents=True)
        environment = os.environ | {"TMPDIR": "/proc/self/cwd/scratch"}
        return subprocess.run(
            command, capture_output=True, text=True, timeout=200, cwd=disks / str(number), env=environment
        )

    with ThreadPoolExecutor(2) as agents:
        return list(agents.map(node, range(2)))
