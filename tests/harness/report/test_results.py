import json
import sys
from importlib.metadata import version

import pytest

from commands import rankwise_in_process
from rankwise.records.results import read_results
from stored_results import STORED

WITH_AND_WITHOUT_XDIST = pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "1"], marks=pytest.mark.periodic)], ids=["serial", "xdist"]
)


def test_a_result_does_not_depend_on_the_worker_that_ran_it(pytester):
    pytester.makepyfile("""
        import pytest

        def test_passes(): pass

        @pytest.mark.xfail(reason="mended", strict=True)
        def test_passes_unexpectedly(): pass
    """)
    pytester.runpytest_subprocess("--ranks-results=out.jsonl", "-n", "1").assert_outcomes(passed=1, failed=1)
    stored = [(result.signature, result.message) for result in read_results(pytester.path / "out.jsonl")]
    assert stored == [(None, ""), ("[XPASS(strict)] mended", "[XPASS(strict)] mended")]


@WITH_AND_WITHOUT_XDIST
def test_a_killed_run_resumes_with_nothing_lost_or_repeated(pytester, descendants, workers):
    pytester.makepyfile("""
        import os, signal, time, pytest

        @pytest.fixture(autouse=True)
        def count(request):
            with open("ran", "a") as ran:
                ran.write(request.node.name + " ")

        @pytest.mark.ranks(2)
        def test_on_ranks(rank):
            __import__("torch").distributed.barrier()
            assert rank == 0

        @pytest.mark.xfail
        def test_expected(): raise KeyError

        def test_killer(request):
            if not os.path.exists("killed"):
                open("killed", "w").close()
                while not os.path.exists("out.jsonl") or open("out.jsonl").read().count("\\n") < 2:
                    time.sleep(0.05)
                if hasattr(request.config, "workerinput"):
                    os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)

        def test_last(): pytest.skip("why")
    """)
    file, arguments = pytester.path / "out.jsonl", ["--ranks-results=out.jsonl", "--ranks-backend=gloo", *workers]
    assert pytester.runpytest_subprocess(*arguments).ret == -9
    file.write_text(file.read_text() + '{"schema": 1, "test": "test_ki')
    assert [result.remaining for result in read_results(file)] == [3, 2]

    resumed = pytester.runpytest_subprocess(*arguments, "--ranks-resume")

    resumed.assert_outcomes(passed=1, skipped=1)
    assert resumed.ret == 1
    results = read_results(file)
    assert [result.outcome for result in results] == ["failed", "xfailed", "passed", "skipped"]
    assert [result.remaining for result in results] == [3, 2, 1, 0]
    first = results[0]
    assert (first.failing_rank, first.backend, first.devices, first.torch) == (1, "gloo", ["cpu"] * 2, version("torch"))
    assert first.collectives_on == ["gloo"]
    assert first.signature == "assert N == N"
    ran = (pytester.path / "ran").read_text().split()
    assert ran == ["test_on_ranks"] * 2 + ["test_expected", "test_killer", "test_killer", "test_last"]


@pytest.mark.parametrize("change", [{"torch": "1.0"}, {"backend": "nccl"}], ids=["torch", "backend"])
def test_results_from_another_setup_are_not_resumed(pytester, change):
    pytester.makepyfile("def test_it(): assert __name__")
    pytester.makefile(".jsonl", out=json.dumps(json.loads(STORED) | {"torch": version("torch")} | change))
    result = pytester.runpytest_subprocess("--ranks-results=out.jsonl", "--ranks-resume", "--ranks-backend=gloo")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*cannot resume*{next(iter(change.values()))}*"])


def test_shards_run_each_test_once_and_a_finished_run_resumes_to_success(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.parametrize('n', range(9))\ndef test_it(n): assert n < 9")
    for flag in ("--ranks-shard=1/2", "--ranks-shard=2/2", "--ranks-resume"):
        assert pytester.runpytest_subprocess("--ranks-results=out.jsonl", flag).ret == 0
    tests = [result.test for result in read_results(pytester.path / "out.jsonl")]
    assert len(tests) == len(set(tests)) == 9
    assert pytester.runpytest_subprocess("--ranks-shard=0/2").ret == pytest.ExitCode.USAGE_ERROR


def test_a_results_file_outside_the_project_does_not_move_the_rootdir(pytester, tmp_path):
    pytester.makeini("[pytest]")
    pytester.makepyfile(test_it="def test_it(): assert __name__")
    file = str(tmp_path / "out.jsonl")
    command = [sys.executable, "-m", "pytest", "--ranks-results", file]
    assert pytester.run(*command, "-n", "1").ret == 0
    assert [result.test for result in read_results(tmp_path / "out.jsonl")] == ["test_it.py::test_it"]
    pytester.run(*command, "--ranks-resume").stderr.fnmatch_lines(["*write --ranks-results=*"])


def test_a_run_that_was_killed_before_its_first_result_does_not_resume_the_one_before(pytester, monkeypatch):
    pytester.makepyfile("""
        import os
        def test_it():
            if os.environ["STATE"] == "killed":
                os.kill(os.getpid(), 9)
            assert os.environ["STATE"] == "good"
    """)
    for state, flags, status in (("good", [], 0), ("killed", [], -9), ("bad", ["--ranks-resume"], 1)):
        monkeypatch.setenv("STATE", state)
        assert pytester.runpytest_subprocess("--ranks-results=out.jsonl", *flags).ret == status
    assert len({result.run for result in read_results(pytester.path / "out.jsonl")}) == 2
    assert [path.name for path in pytester.path.glob("*out.jsonl*")] == ["out.jsonl"]


def test_a_shard_with_no_test_leaves_a_file(pytester):
    pytester.makepyfile("def test_it(): assert __name__")
    for shard in (1, 2):
        assert pytester.runpytest_subprocess(f"--ranks-results={shard}.jsonl", f"--ranks-shard={shard}/2").ret == 0
    assert rankwise_in_process("report", "1.jsonl", "2.jsonl", cwd=pytester.path).stdout == "1 passed\n"
