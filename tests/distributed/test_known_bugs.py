"""Each known bug has a script that needs only torch, and that fails on exactly the versions the bug names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rankwise.records.known_bugs import known_bugs

# Arguments with which a reproducer shows its bug in another form.
OTHER_FORMS = [f"masked-partial-input {form}" for form in ("eager dynamic", "aot_eager", "aot_eager dynamic")]
OTHER_FORMS.append("stale-global-size uneven")


def reproducer(name):
    return Path(__file__).with_name("reproducers") / f"{name.replace('-', '_')}.py"


def test_no_reproducer_is_missing_or_uses_rankwise():
    for name in known_bugs():
        assert "rankwise" not in reproducer(name).read_text()


@pytest.mark.periodic
@pytest.mark.parametrize("command", [*known_bugs(), *OTHER_FORMS])
def test_reproducer(command):
    name, *arguments = command.split()
    bug = known_bugs()[name]
    run = subprocess.run([sys.executable, reproducer(name), *arguments], capture_output=True, text=True, timeout=600)
    frames = [f"{path}:{function}" for path, function in re.findall(r'/torch/(\S+)", line \d+, in (\S+)', run.stderr)]
    # A silent bug's script asserts with the bug's name.
    shows_bug = bug.is_error(run.stderr, frames) if bug.error else f"AssertionError: {name}" in run.stderr
    device = "cuda" if "cpu" in bug.spares and torch.cuda.is_available() else "cpu"
    assert (shows_bug and run.returncode != 0) == bug.affects(torch.__version__, device), run.stderr[-3000:]
