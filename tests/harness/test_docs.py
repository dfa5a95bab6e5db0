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
from typer.main import get_command

from commands import ROOT, rankwise
from rankwise.cli.main import app

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_readmes_command_prints_what_it_shows():
    ((command, *shown),) = (block.splitlines() for block in blocks("console"))
    done = rankwise(*shlex.split(command)[2:], "--ranks-backend=gloo", cwd=ROOT)
    assert done.stdout.startswith("pass on torch")
    assert set(shown[1:]) <= set(done.stdout.splitlines())


def test_every_command_in_the_manual_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^(?:\$ |\S+/)?rankwise ([^:].*)", text, re.MULTILINE)
    assert len(commands) > 15
    for words in map(shlex.split, commands):
        assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "tests/"))), words
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("rankwise", words)


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_readmes_test(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(requirement).namelist()} == {
            "rankwise"
        }
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement], check=True)
    # Borrow the dependencies. A folder named in a .pth file comes last, and its own .pth files are not read.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))
    own_copy = f"import rankwise\nassert rankwise.__file__.startswith({str(packages)!r})\n"
    (tmp_path / "test_mine.py").write_text(own_copy + blocks("python")[0])

    done = subprocess.run([python, "-m", "pytest", "test_mine.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
