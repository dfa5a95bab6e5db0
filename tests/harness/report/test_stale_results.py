"""No report shows an old pass for a run that did not finish."""

import pytest

from commands import rankwise_in_process
from rankwise.records.results import read_results

TESTS = """
import os, pytest

@pytest.mark.parametrize("n", range(int(os.environ["COUNT"])))
def test_it(request, n):
    if request.session.items.index(request.node) == int(os.environ["DIES_AT"]):
        os.kill(os.getpid(), 9)
"""


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester, self.monkeypatch = pytester, monkeypatch
        pytester.makepyfile(test_it=TESTS)
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(self, *flags, count=8, dies_at=-1):
        self.monkeypatch.setenv("COUNT", str(count))
        self.monkeypatch.setenv("DIES_AT", str(dies_at))
        return self.pytester.runpytest_subprocess("-p", "rankwise.plugin", "--ranks-results=out.jsonl", *flags)

    def report(self):
        done = rankwise_in_process("report", "out.jsonl")
        return done.returncode, done.stdout


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.mark.parametrize("flag", ["-q", "-knothing"], ids=["killed", "found no test"])
def test_a_second_run_with_no_result_is_not_the_first_ones_pass(project, flag):
    project.run()
    project.run(flag, dies_at=0)
    assert project.report()[0] == 1
    assert project.run("--ranks-resume").parseoutcomes()["passed"] == 8
    assert project.report() == (0, "8 passed\n")


@pytest.mark.parametrize("death", ["import nowhere", "import os; os._exit(3)"])
@pytest.mark.parametrize("is_first", [False, True], ids=["after a pass", "first run"])
def test_a_run_that_dies_in_a_conftest_leaves_a_mark(project, death, is_first):
    if not is_first:
        project.run()
    conftest = project.pytester.makeconftest(death)
    project.run()
    assert (project.report()[0], "unfinished runs" in project.report()[1]) == (1, True)
    conftest.unlink()
    assert project.run("--ranks-resume").parseoutcomes()["passed"] == 8
    assert project.report() == (0, "8 passed\n")


def test_what_runs_no_test_leaves_the_results_as_they_are(project):
    project.run()
    stored = (project.pytester.path / "out.jsonl").read_text()
    for flag in ("--collect-only", "--help", "--fixtures"):
        assert project.run(flag).ret == 0
    assert (project.pytester.path / "out.jsonl").read_text() == stored


@pytest.mark.parametrize("flag", ["--ranks-resume", "test_other.py"])
def test_a_collection_error_fails_the_report_until_it_is_mended(project, flag):
    project.pytester.makepyfile(test_other="import nowhere")
    project.run("--continue-on-collection-errors")
    project.run("test_it.py")
    assert project.report()[0] == 1
    project.pytester.makepyfile(test_other="def test_other(): assert __name__")
    project.run(flag)
    assert project.report() == (0, "9 passed\n")


def test_a_class_that_fails_to_collect_is_not_mended_by_its_neighbours(project):
    broken = "class TestBroken:\n    @pytest.mark.parametrize('absent', [1])\n    def test_it(self): ..."
    project.pytester.makepyfile(test_it=TESTS + broken)
    project.run("--continue-on-collection-errors")
    assert (project.report()[0], "8 passed, 1 error" in project.report()[1]) == (1, True)


def test_expectations_are_not_rewritten_by_several_workers(project, monkeypatch):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    refused = project.run("-p", "xdist.plugin", "-n", "2")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["*EXPECTTEST_ACCEPT cannot be used with -n*"])
    assert project.run("-p", "xdist.plugin", "-n", "0").ret == 0


@pytest.mark.parametrize("dies_at", [0, 1])
def test_a_dead_shard_is_unfinished_until_a_resume_has_run_its_tests(project, dies_at):
    for shard in ("1/2", "2/2"):
        earlier = project.run(f"--ranks-shard={shard}").parseoutcomes()["passed"]
    assert project.run("--ranks-shard=1/2", dies_at=dies_at).ret == -9
    assert project.run("--ranks-shard=2/2", "--ranks-resume").parseoutcomes()["passed"] == earlier
    assert "unfinished runs" in project.report()[1]
    assert project.run("--ranks-resume").parseoutcomes()["passed"] == 8 - earlier - dies_at
    assert project.report() == (0, "8 passed\n")


def test_a_shard_that_was_resumed_into_a_run_starts_a_new_one_when_it_runs_again(project):
    project.run("--ranks-shard=1/2")
    project.run("--ranks-shard=2/2", "--ranks-resume")
    project.run("--ranks-shard=2/2", dies_at=0)
    assert project.run("--ranks-resume").parseoutcomes()["passed"] == 8


def test_a_resume_finishes_a_shard_that_died_before_another_ran(project):
    project.run("--ranks-shard=1/2", dies_at=1)
    project.run("--ranks-shard=2/2")
    assert project.report()[0] == 1
    project.run("--ranks-resume")
    assert project.report() == (0, "8 passed\n")
    assert len(read_results(project.pytester.path / "out.jsonl")) == 8


def test_a_test_vanishes_between_two_runs_in_one_file_but_not_from_a_narrower_one(project):
    project.run()
    project.run("-k", "3")
    assert project.report() == (0, "8 passed\n")
    project.run(count=7)
    assert project.report() == (1, "7 passed\nvanished (1):\n  test_it.py::test_it[7]\n")
    project.run(count=7)
    assert project.report() == (0, "7 passed\n")


def test_results_that_cannot_be_written_end_the_run_with_the_cause(project):
    for flag, cause in (("=", "--ranks-results is empty"), ("=/proc/out", "cannot write /proc/out")):
        project.run(f"--ranks-results{flag}").stderr.fnmatch_lines([f"ERROR: {cause}*"])
    project.pytester.makepyfile(test_it="import os\ndef test_it(): os.remove('out.jsonl'); os.mkdir('out.jsonl')")
    result = project.run()
    assert (result.ret, "INTERNALERROR" in result.stdout.str()) == (pytest.ExitCode.USAGE_ERROR, False)
    result.stdout.fnmatch_lines(["*cannot write*out.jsonl*"])
