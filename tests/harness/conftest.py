import contextlib
import json
import os
import site
import subprocess
import sys
import time
import uuid
import venv
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from typer.testing import CliRunner

from rankwise.ranks.machine import BackendPolicy
from rankwise.records.errors import UsageError
from rankwise.runner.runner import open_pool


@pytest.fixture(autouse=True)
def _own_pytest_settings(monkeypatch):
    """Inner runs must not inherit what steers the outer one."""
    for name in ("PYTEST_ADDOPTS", "EXPECTTEST_ACCEPT", "DISABLED_TESTS_FILE", "PR_BODY", "COMMIT_MESSAGES", "CI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    # With one hash seed, one parent imports torch and not several. `hash_seeds_by_rank` undoes this.
    monkeypatch.setenv("PYTHONHASHSEED", "0")


@pytest.fixture
def hash_seeds_by_rank(monkeypatch):
    """Ranks get different hash seeds, and so different parents, as they do for users."""
    monkeypatch.delenv("PYTHONHASHSEED")


@pytest.fixture(scope="module")
def _pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def reused_parents(_pools, monkeypatch):
    """The commands that a module runs in this process share their parents."""
    from reused_pool import ReusedPool

    def open_pool(policy, launch):
        if policy not in _pools:
            _pools[policy] = ReusedPool(policy)
        return contextlib.nullcontext(_pools[policy])

    monkeypatch.setattr("rankwise.cli.session.open_pool", open_pool)


class Descendants:
    """Finds every process that inherited a tag, however it was orphaned."""

    def __init__(self):
        self.tag = uuid.uuid4().hex

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("RANKWISE_TEST_TAG") == self.tag:
                    found.append(process)
        return found

    def left_after(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := self.alive()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left


@pytest.fixture
def descendants(monkeypatch):
    tracker = Descendants()
    monkeypatch.setenv("RANKWISE_TEST_TAG", tracker.tag)
    yield tracker
    for process in tracker.alive():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def command(monkeypatch, reused_parents):
    """A command in this process, which spares each test the imports of torch. Gives its status and its output."""
    from rankwise.cli.main import app

    def run(mistake, *arguments):
        monkeypatch.setenv("MISTAKE", mistake)
        done = CliRunner().invoke(app, [*map(str, arguments), "--ranks-backend=gloo"])
        if isinstance(done.exception, UsageError):
            return 2, f"{done.stdout}{done.exception}"
        assert done.exception is None or isinstance(done.exception, SystemExit), done.exception
        return done.exit_code, done.stdout

    return run


@pytest.fixture
def tiny_llama(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 64, "hidden_size": 32}
    config |= {"intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return f"hf:{tmp_path}"


@pytest.fixture(scope="module")
def gloo_pool():
    with open_pool(BackendPolicy("gloo"), None) as pool:
        yield pool


@pytest.fixture
def python_with(pytestconfig):
    """Gives the Python of an environment that has some packages on top of this one's."""

    def install(*packages):
        folder = pytestconfig.cache.mkdir(f"{Path(sys.prefix).name}-{packages[0]}")
        python = folder / "bin" / "python"
        with FileLock(folder / "lock"):
            if not (folder / "ready").exists():
                venv.create(folder, with_pip=True)
                next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(site.getsitepackages()[0])
                subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
                (folder / "ready").touch()
        return str(python)

    return install
