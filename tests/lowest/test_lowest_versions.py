"""`make test-lowest` runs this with the lowest versions that are declared. The default tests run it too."""

import subprocess

import pytest
import torch
import torch.distributed as dist
from typer.main import get_command

from commands import RANKWISE
from rankwise.cli.main import app

ADOPTED = """
import torch
from torch.testing._internal.common_distributed import MultiProcessTestCase

class Two(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_passes(self):
        assert self.rank < 2

    def test_fails(self):
        assert self.rank == 0, "on the second rank"
"""


@pytest.mark.ranks(2)
def test_a_marked_test(rank, device):
    total = torch.tensor(rank + 1, device=device)
    dist.all_reduce(total)
    assert total == 3


def test_a_marked_test_that_fails_and_adopted_ones(pytester):
    marked = "import pytest\n@pytest.mark.ranks(2)\ndef test_marked(rank): assert rank == 0"
    pytester.makepyfile(test_marked=marked, test_adopted=ADOPTED)
    result = pytester.runpytest_subprocess("--ranks-adopt", "--ranks-results=results.jsonl", "-n1")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines_random(["*rank 1: *on the second rank*", "*rank 1: assert 1 == 0*"])


@pytest.mark.parametrize("command", ["", *get_command(app).commands, "disabled import"])
def test_the_help(command):
    done = subprocess.run([*RANKWISE, *command.split(), "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith(f"Usage: rankwise {command}")) == (0, True), done.stderr
