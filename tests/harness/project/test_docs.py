"""The README's examples, and the package as a user installs it."""

import os
import re
import shlex
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from commands import ROOT, rankwise, torchrun, with_json

README = (ROOT / "README.md").read_text()


@pytest.fixture
def no_other_rankwise(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.mark.periodic
def test_the_readmes_command_prints_what_it_shows():
    ((command, *shown),) = (block.splitlines() for block in blocks("console") if "$ rankwise" in block)
    done = rankwise(*shlex.split(command)[2:], "--ranks-backend=gloo", cwd=ROOT)
    assert done.stdout.startswith("pass on torch")
    assert set(shown[1:]) <= set(done.stdout.splitlines())


def install(tmp_path, source):
    """Into a new environment. Returns its Python."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.partition("/")[0].partition("-")[0] for name in names} == {"rankwise", "rankwise_audit.pth"}
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement], check=True)
    # Borrow the dependencies. A folder named in a .pth file comes last, and its own .pth files are not read.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    own_copy = f"import rankwise\nassert rankwise.__file__.startswith({str(packages)!r})\n"
    (tmp_path / "test_mine.py").write_text(own_copy + blocks("python")[0])
    return python


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.periodic)])
def test_an_installed_package_runs_the_readmes_test(tmp_path, no_other_rankwise, source):
    command = [install(tmp_path, source), "-m", "pytest", "test_mine.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.periodic
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_each_command(tmp_path, monkeypatch, no_other_rankwise, source):
    python = install(tmp_path, source)
    script = ROOT / "examples" / "train.py"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("RULE", "shards its dim")
    for arguments, words in [
        (["check", "builtin:mlp", "--mesh=dp=2", "--backend=eager"], "pass on torch"),
        (["audit", "--", python, *torchrun()[1:], "--nproc-per-node=2", script], "DDP on 2 ranks"),
        (["ops", ROOT / "tests/harness/ops/own_rule.py", "--samples=1", "--scripts=."], "script: own_rule"),
    ]:
        done = subprocess.run([python.with_name("rankwise"), *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert words in done.stdout, done.stdout + done.stderr


@pytest.mark.periodic
@pytest.mark.parametrize(("flags", "verdict"), [([], "pass"), (["--fault"], "mismatch")])
def test_the_readmes_audits(tmp_path, monkeypatch, flags, verdict):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = ROOT / "examples" / "train.py"
    against = [] if flags else ["--against", shlex.join([sys.executable, str(script)])]
    command = [*torchrun(), "--nproc-per-node=2", script, *flags]
    done, found = with_json(tmp_path, "audit", *against, "--", *command, cwd=tmp_path)
    assert found["verdict"] == verdict, done.stdout
