"""Each known bug has a script that needs only torch, and that fails on exactly the versions the bug names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rankwise.internals.versions import torch_is_at_least
from rankwise.records.known_bugs import known_bugs

# Arguments with which a reproducer shows its bug in another form.
OTHER_FORMS = [f"masked-partial-input {form}" for form in ("eager dynamic", "aot_eager", "aot_eager dynamic")]
OTHER_FORMS.append("stale-global-size uneven")
# What a script meets on a torch before 2.13, which does not get as far as the bug.
NO_RULE = "does not have a sharding strategy registered"
OUT_OF_REACH = {
    **dict.fromkeys(["running-statistics-lost", "nansum-partial", "adaptive-pool-gradient"], NO_RULE),
    **dict.fromkeys(["solve-triangular-batch", "pinv-partial-tolerance"], NO_RULE),
    **dict.fromkeys(
        ["symbolic-flatten-of-columns", "strided-shard-output"], "Attempted to flatten multiple dimensions"
    ),
    "cauchy-placement": "in-place operations that require placement changes are not supported",
    "guard-without-a-source": "unhashable type: non-nested SymInt",
    "hsdp-reentrant-group": "got mixed torch.Tensor and DTensor",
    "inductor-nary-max": "is not tracked with proxy",
    "selective-checkpoint-around-compiled": "Please convert all Tensors to FakeTensors first",
    "unused-parameter-dtype": "has no attribute 'set_reduce_scatter_unused_params'",
}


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
    if bug.affects(torch.__version__, device):
        assert (shows_bug, run.returncode != 0) == (True, True), run.stderr[-3000:]
    elif name in OUT_OF_REACH and not torch_is_at_least("2.13"):
        assert (shows_bug, OUT_OF_REACH[name] in run.stderr) == (False, True), run.stderr[-3000:]
    else:
        assert run.returncode == 0, run.stderr[-3000:]
