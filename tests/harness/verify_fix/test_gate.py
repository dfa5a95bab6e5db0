"""`verify-fix --affected --only-regressions`: it may leave out only tests that cannot fail."""

import difflib

import pytest

from commands import with_json
from rankwise.revisions.overlay import installed_torch

TESTS = """
import os, subprocess, sys
import pytest, torch
from helper import GAIN

def ran(name):
    with open(os.environ["LOG"], "a") as log:
        print(name, file=log)

@pytest.mark.ranks(2)
def test_on_the_last_rank(rank):
    if rank == 1:
        ran("rank")
        assert torch.nn.init.calculate_gain("tanh") == GAIN

@pytest.mark.ranks(1)
def test_traced():
    ran("traced")
    scaled = torch.compile(lambda x: x * torch.nn.init.calculate_gain("tanh"), backend="eager", fullgraph=True)
    assert scaled(torch.ones((), dtype=torch.float64)) == GAIN

@pytest.mark.ranks(1)
def test_another_branch():
    ran("other")
    assert torch.nn.init.calculate_gain("linear") == 1

@pytest.mark.ranks(1)
def test_in_a_subprocess():
    ran("subprocess")
    subprocess.run([sys.executable, "-c", "pass"], check=True)
"""
BREAKS = "return 5.0 / 3", "return 5.0 / 4"


@pytest.fixture
def gate(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "test_it.py").write_text(TESTS)
    (project / "helper.py").write_text("GAIN = 5 / 3")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("LOG", str(log := tmp_path / "log"))

    def run(old, new, flags=("--affected", "--only-regressions"), arguments=()):
        before = (installed_torch() / "nn" / "init.py").read_text()
        assert old in before
        sides = (text.splitlines(keepends=True) for text in (before, before.replace(old, new, 1)))
        (tmp_path / "patch").write_text(
            "".join(difflib.unified_diff(*sides, "a/torch/nn/init.py", "b/torch/nn/init.py"))
        )
        log.write_text("")
        done, found = with_json(
            tmp_path, "verify-fix", "--patch", tmp_path / "patch", *flags, "--", *arguments, cwd=project
        )
        return done, [test.rpartition("::")[2] for test in found["broken"]], sorted(log.read_text().split())

    run.project = project
    return run


@pytest.mark.parametrize("arguments", [["-n2"], pytest.param([], marks=pytest.mark.periodic)])
def test_only_the_tests_that_may_reach_a_line_run_again(gate, arguments):
    done, broken, ran = gate(*BREAKS, arguments=arguments)
    assert (done.returncode, sorted(broken)) == (1, ["test_on_the_last_rank", "test_traced"]), done.stdout + done.stderr
    assert ran == ["other", "rank", "rank", "subprocess", "subprocess", "traced", "traced"]
    with open(done.stdout.partition("The tracebacks are in ")[2].splitlines()[0]) as log:
        assert "assert 1.25 == " in log.read()


@pytest.mark.periodic
@pytest.mark.parametrize("arguments", [[], ["-n2"]])
def test_the_map_is_kept_until_what_it_rests_on_changes(gate, arguments):
    unreached = "num_zeros = ", "num_zeros = 1 + "
    done, broken, ran = gate(*unreached, arguments=arguments)
    assert (done.returncode, broken, "No test reaches: `torch/nn/init.py:" in done.stdout) == (0, [], True), done.stdout
    assert gate(*unreached, arguments=arguments)[2] == ["subprocess"]
    everything = ["other", "rank", "subprocess", "traced"]
    assert gate("import math\n", "import math\nimport os\n", arguments=arguments)[2] == everything

    (gate.project / "test_new.py").write_text("from test_it import ran\ndef test_new(): ran('new')")
    assert gate(*unreached, arguments=arguments)[2] == ["new", "new", "subprocess"]
    (gate.project / "helper.py").write_text("GAIN = 5 / 4")
    done, broken, ran = gate(*BREAKS, arguments=arguments)
    assert (done.returncode, broken, "2 fixed" in done.stdout, ran.count("other")) == (0, [], True, 2), done.stdout


@pytest.mark.periodic
def test_the_programs_that_inductor_starts_do_not_select_its_test(gate):
    (gate.project / "test_it.py").write_text(TESTS.replace('backend="eager"', 'backend="inductor"'))
    gate("num_zeros = ", "num_zeros = 1 + ")
    assert gate("num_zeros = ", "num_zeros = 2 + ")[2] == ["subprocess"]
    assert "test_traced" in gate(*BREAKS)[1]


@pytest.mark.periodic
def test_only_regressions_reuses_the_run_before_the_patch(gate):
    harmless = "return 5.0 / 3", "return 10.0 / 6"
    assert gate(*harmless, flags=["--only-regressions"])[0].returncode == 0
    done, broken, ran = gate(*BREAKS, flags=["--only-regressions"])
    assert (done.returncode, len(broken), ran) == (1, 2, ["other", "rank", "subprocess", "traced"]), done.stdout
