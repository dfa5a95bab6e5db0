import ctypes
import json
import os
import shlex
import socket
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FILES = ["best.pt", "last.pt", "train.log", "out/a", "out/deep/c", "../elsewhere/train.log"]


def without_privileges():
    """Root then gets no right that the files' modes do not give, and can make no namespace."""
    for capability in range(64):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)


class Project:
    """The files of a finished run, with a home and a TMPDIR of their own."""

    python = shlex.quote(sys.executable)

    def __init__(self, root):
        self.root, self.folder = root, root / "run"
        for name in ("home", "tmp"):
            (root / name).mkdir(parents=True)
        for name in FILES:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"the real {name}\n")
        (self.folder / "empty").touch()
        (self.folder / "latest").symlink_to("out")
        self.environment = os.environ | {"HOME": str(root / "home"), "TMPDIR": str(root / "tmp")}
        for variable in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"):
            self.environment.pop(variable, None)
        self.environment["GLOO_SOCKET_IFNAME"] = "lo"

    def state(self):
        """A file's inode and ctime count, so one that was moved away and back has been touched."""
        found = {}
        for path in self.root.rglob("*"):
            name, status = str(path.relative_to(self.root)), path.lstat()
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
            times = None if stat.S_ISDIR(status.st_mode) else (status.st_mtime_ns, status.st_ctime_ns)
            if not name.startswith("tmp/torchinductor_"):
                found[name] = (status.st_ino, status.st_mode, times, content)
        return found

    def touched(self, before):
        after = self.state()
        return [name for name in before if before[name] != after.get(name)]

    def code(self, source):
        """The shell command that runs Python source."""
        imports = "import errno, fcntl, glob, os, shutil, signal, socket, sqlite3, stat, subprocess, sys, time"
        return shlex.join([sys.executable, "-c", f"{imports}\n{textwrap.dedent(source)}"])

    def in_keeper(self, source):
        """Run Python source as the keeper starts, to stand in for another kernel or file system."""
        site = self.root.parent / "site"
        site.mkdir()
        body = textwrap.indent(textwrap.dedent(source), "    ")
        (site / "sitecustomize.py").write_text(f"import sys\nif 'rankwise.sandbox.keeper' in sys.orig_argv:{body}")
        self.environment["PYTHONPATH"] = str(site)

    def popen(self, command, before=without_privileges):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "preexec_fn": before}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)

    def start(self, *commands, **options):
        return self.popen([sys.executable, HERE / "launch_only.py", *commands], **options)

    def finish(self, process):
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return json.loads(output) | {"errors": errors}

    def run(self, *commands):
        return self.finish(self.start(*commands))

    def refusal(self, process):
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 2, errors
        return errors

    def pause(self, first, then="true", **options):
        """A run that has done `first`. It does `then` once `resume` is called."""
        process = self.start(f"{first}; touch ready; until [ -e ../go ]; do sleep 0.02; done; {then}", **options)
        self.wait_for("ready", process)
        return process

    def wait_for(self, name, process):
        while not (self.folder / name).exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)

    def resume(self, process):
        (self.root / "go").touch()
        result = self.finish(process)
        (self.root / "go").unlink()
        return result

    def read(self, name):
        return (self.folder / name).read_text()


@pytest.fixture
def project():
    """Not in `tmp_path`: a data loader's socket is in TMPDIR, and its path may have only 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Project(Path(folder).resolve() / "project")


@pytest.fixture
def twin(tmp_path):
    return lambda name: Project(tmp_path / name)


@pytest.fixture
def server():
    """A service of the user's. What reaches it waits to be accepted."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener
