import re
import signal
import subprocess
import sys
import time

import pytest

from junit import read_outcomes
from rank_faults import FAULTS, SAMPLES

WITH_AND_WITHOUT_XDIST = pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.periodic)], ids=["serial", "xdist"]
)


@WITH_AND_WITHOUT_XDIST
def test_each_fault_gets_its_outcome_and_leaves_no_process(pytester, descendants, hash_seeds_by_rank, workers):
    pytester.makepyfile(test_faults=(SAMPLES / "faults.py").read_text())
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "--show-capture=no", *workers, timeout=280)

    outcomes = read_outcomes(pytester.path / "out.xml")
    assert {name: kind for name, (kind, _) in outcomes.items()} == {f"test_{n}": row[0] for n, row in FAULTS.items()}
    for name, (kind, *patterns) in FAULTS.items():
        text = outcomes[f"test_{name}"][1]
        for pattern in patterns:
            assert re.search(pattern, text), f"{name}: {text}"
        if kind == "failure" and name != "strict_xpass":
            assert f"rerun: pytest test_faults.py::test_{name}" in text
    assert result.ret == 1
    assert descendants.left_after(1) == []


@WITH_AND_WITHOUT_XDIST
@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.periodic), signal.SIGKILL],
    ids=lambda number: number.name,
)
def test_ending_pytest_ends_every_rank(pytester, descendants, workers, number):
    pytester.makepyfile("""
        import os, pathlib, signal, subprocess, time, pytest

        @pytest.mark.ranks(2)
        def test_stubborn(rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path(f"draft{rank}").write_text(f"{os.getpid()} {child.pid}")
            os.rename(f"draft{rank}", f"pids{rank}")
            time.sleep(600)
    """)
    run = subprocess.Popen(
        [sys.executable, "-m", "pytest", *workers],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(files := list(pytester.path.glob("pids*"))) < 2:
        assert run.poll() is None
        time.sleep(0.05)
    pids = {int(pid) for file in files for pid in file.read_text().split()}
    assert pids <= {process.pid for process in descendants.alive()}

    run.send_signal(number)

    deadline = time.monotonic() + 3
    while pids & {process.pid for process in descendants.alive()}:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert run.wait(30) != 0


def test_no_state_reaches_a_rank_from_an_earlier_test(pytester):
    pytester.makepyfile("""
        import os, pytest, torch

        SEEN = []

        def pollute():
            SEEN.append(1)
            os.environ["POLLUTED"] = "1"
            os.chdir("/")
            torch.set_default_dtype(torch.float64)
            torch.ones(2000, 2000).sum()

        def test_in_the_pytest_process():
            pollute()

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("turn", range(2))
        def test_on_ranks(turn):
            assert not SEEN and "POLLUTED" not in os.environ and os.getcwd() != "/"
            assert torch.get_default_dtype() == torch.float32
            pollute()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


def test_bad_markers_are_refused_at_collection(pytester):
    complaints = {
        "ranks(0)": "at least 1, not 0",
        "ranks(3, dp=2, tp=2)": "3 ranks disagree with the mesh dp=2,tp=2",
        "ranks(100000)": "above the limit of 64",
        "ranks(dp=16, tp=8)": "is 128, above the limit of 64",
        "ranks('2')": "not '2'",
        "ranks(True)": "not True",
        "ranks": "give one rank count or a mesh",
        "ranks(2, timout=5)": "did you mean timeout?",
        "ranks(2, timeout=0)": "timeout must be",
        "ranks(2, timeout=float('nan'))": "timeout must be",
    }
    tests = [f"@pytest.mark.{marker}\ndef test_{i}(): pass" for i, marker in enumerate(complaints)]
    pytester.makepyfile("\n".join(["import pytest", *tests]))
    result = pytester.runpytest_subprocess()
    result.stdout.fnmatch_lines([f"*test_{i}: bad ranks marker:*{text}*" for i, text in enumerate(complaints.values())])
    assert result.ret == 2


def join_and_wait(context):
    context.init_process_group()
    time.sleep(60)


def test_a_rank_is_queried_only_once_its_stacks_have_arrived(gloo_pool, tmp_path, monkeypatch):
    """A dump of the stacks can crash a rank whose thread is answering a query."""
    with gloo_pool.job(join_and_wait, 2, tmp_path, timeout=0.5) as supervisor:
        send, had_stacks = supervisor.host.send, []

        def note_queries(command):
            if command == "query":
                had_stacks.append([b"join_and_wait" in log.stacks for log in supervisor.logs.values()])
            send(command)

        monkeypatch.setattr(supervisor.host, "send", note_queries)
        result = supervisor.run()
    assert had_stacks == [[True, True]]
    assert [failure.kind for failure in result.failures] == ["hang"]
    assert all(log.comm_state for log in result.logs)
