"""Ranks behave as separate interpreters. The docstrings in samples/interpreters have the right answers."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from commands import with_json

SAMPLES = Path(__file__).with_name("samples") / "interpreters"


@pytest.fixture
def run(pytester, monkeypatch, hash_seeds_by_rank):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*arguments, samples=()):
        shutil.copy(SAMPLES / "two_ranks.py", pytester.path)
        for name in samples:
            shutil.copy(SAMPLES / f"{name}.py", pytester.path / f"test_{name}.py")
        (file := pytester.path / "results.jsonl").unlink(missing_ok=True)
        done = pytester.runpytest_subprocess("--ranks-results=results.jsonl", *arguments)
        results = map(json.loads, file.read_text().splitlines())
        return done, {result["test"].rpartition("::test_")[2]: result for result in results}

    return run


def assert_ends(results, expected):
    """For each test: its outcome, or the words of its failure."""
    assert results.keys() == expected.keys()
    for name, end in expected.items():
        outcome, message = results[name]["outcome"], results[name]["message"]
        assert outcome == end if end in ("passed", "skipped") else outcome == "failed" and end in message, (
            name,
            message,
        )


MORE = """
import ctypes, os, sys, tempfile, time, pytest, torch

LOG = open(f"rank {os.environ.get('RANK')}.log", "w")
pytestmark = pytest.mark.ranks(2)

class Aborting:
    def __del__(self):
        os.abort()

def test_no_other_module_is_seen(rank):
    LOG.write(f"written by {rank}")
    globals()["kept"] = tempfile.TemporaryDirectory(dir=".", prefix="temporary")
    assert torch.get_default_dtype() == torch.float32
    assert {"test_leaky", "torch.testing._internal.common_utils"}.isdisjoint(sys.modules)
    assert {"LEAKED", "PYTHONHASHSEED"}.isdisjoint(os.environ)

def test_a_native_handler_aborts(rank):
    libc = ctypes.CDLL(None)
    if rank:
        libc["__cxa_atexit"](libc.abort, None, None)

def test_a_global_aborts_as_it_is_freed(rank):
    globals()["kept"] = rank and Aborting()

def test_an_audit_hook_needs_its_globals():
    globals()["events"] = []
    sys.addaudithook(lambda event, arguments: events.append(event))

@pytest.mark.ranks(2, timeout=5)
def test_a_native_handler_hangs():
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    libc.pthread_mutex_lock(mutex := ctypes.c_void_p(libc.calloc(1, 64)))
    libc["__cxa_atexit"](libc.pthread_mutex_lock, mutex, None)

@pytest.mark.parametrize("process", [os.getpid()], ids=lambda pid: f"pid{pid}")
def test_with_an_id_of_its_own(process):
    pass
"""
LEAKY = """
import os, pytest, torch, torch.testing._internal.common_utils

torch.set_default_dtype(torch.float64)
os.environ["LEAKED"] = os.environ["PYTHONHASHSEED"] = "1"

@pytest.mark.ranks(1)
def test_its_own_import_holds():
    assert (torch.get_default_dtype(), os.environ["LEAKED"]) == (torch.float64, "1")
"""


def test_marked_tests(pytester, run, descendants):
    pytester.makepyfile(test_leaky=LEAKY, test_more=MORE)
    _, results = run(samples=["marked"])
    results = {name.partition("[")[0]: result for name, result in results.items()}
    expected = {
        "its_own_import_holds": "passed",
        "rank_read_at_import": "passed",
        "reduces_in_the_order_of_a_set": "assert [",
        "forgets_to_broadcast_a_draw": "assert 0.",
        "a_writer_dies_after_the_body": "exited with status 3",
        "no_other_module_is_seen": "passed",
        "a_native_handler_aborts": "rank 1 died of SIGABRT",
        "a_global_aborts_as_it_is_freed": "rank 1 died of SIGABRT",
        "an_audit_hook_needs_its_globals": "passed",
        "a_native_handler_hangs": "timed out after 5 s",
        "with_an_id_of_its_own": "the test's id must be the same in every process",
    }
    assert_ends(results, expected)
    assert descendants.left_after(2) == []


def test_files_are_flushed_and_cleaned_up_and_the_controllers_are_left_alone(pytester, run):
    pytester.makepyfile(test_more=MORE)
    pytester.makeconftest("import logging\ndef pytest_collection_finish(): logging.warning('collected')")
    done, _ = run(
        "-k", "no_other_module", "--log-file=pytest.log", "--junitxml=out.xml", "-Werror::pytest.PytestWarning"
    )
    done.assert_outcomes(passed=1)
    assert [(pytester.path / f"rank {rank}.log").read_text() for rank in (0, 1)] == ["written by 0", "written by 1"]
    assert list(pytester.path.glob("temporary*")) == []
    assert (pytester.path / "pytest.log").read_text().count("collected") == 3


ADOPTED = """
import os, torch.multiprocessing as mp
from two_ranks import TwoRanks

class TestEnvironment(TwoRanks):
    def setUp(self):
        os.environ["NAMES"] = " ".join(sorted({*os.environ, "NAMES"}))
        super().setUp()

    def test_has_the_same_variables(self):
        self.assertEqual(set(os.environ) - {"TORCH_SHOW_CPP_STACKTRACES"}, set(os.environ["NAMES"].split()))

def test_spawns_for_itself():
    mp.start_processes(print, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("flags", [["--ranks-adopt"], pytest.param([], marks=pytest.mark.periodic)], ids=bool)
def test_adopted_classes_end_as_under_torchs_harness(pytester, run, flags):
    pytester.makepyfile(test_variables=ADOPTED)
    samples = ["continuous_skip", "environment", "other_module_a", "other_module_b", "set_order", "shutdown"]
    done, results = run(*flags, samples=samples)
    expected = {
        "anything": "skipped",
        "default_buffer_keeps_2000": "passed",
        "small_update_survives": "not greater than",
        "gradient_takes_four_bytes": "passed",
        "reduce_in_the_order_of_a_set": "not close",
        "native_destructor_aborts": "died of SIGABRT" if flags else "Expected exit code 0 but got -6",
        "background_writer_dies_after_the_test_body": "exited with status 3" if flags else "but got 3",
        "has_the_same_variables": "passed",
        "spawns_for_itself": "passed",
    }
    assert_ends(results, expected)
    done.assert_outcomes(passed=4, failed=4, skipped=1)
    if flags:
        done.stdout.fnmatch_lines(["*adopted: 8; ran torch's way: 1", "*test_spawns_for_itself: it starts its own*"])


@pytest.mark.periodic
def test_the_rerun_command_brings_the_hash_seeds_back(pytester, run):
    pytester.makepyfile("""
        import pytest, torch.distributed as dist

        @pytest.mark.ranks(4)
        def test_it():
            dist.all_gather_object(hashes := [None] * 4, hash("text"))
            raise KeyError(hashes)
    """)

    def hashes(result):
        return json.loads(re.search(r"KeyError: (\[.*\])", result["message"])[1])

    first = run()[1]["it"]
    assert hashes(run(*shlex.split(first["rerun"])[1:])[1]["it"]) == hashes(first)
    assert hashes(first)[0] not in hashes(first)[1:3]


@pytest.mark.periodic
def test_a_variable_that_a_library_reads_at_import(pytester, run, monkeypatch):
    """The module's setting gets new parents, and a rank's own gets new interpreters."""
    pytester.makepyfile(
        **{
            "site-packages/by_mode": "import os\nVALUE = os.environ.get('MODE')",
            "site-packages/by_rank": "import os\nVALUE = os.environ.get('RANK')",
        },
        test_a="import by_mode, pytest\n@pytest.mark.ranks(1)\ndef test_unset(): assert by_mode.VALUE is None",
        test_b="""
            import os, pytest
            os.environ["MODE"] = "set"
            import by_mode

            @pytest.mark.ranks(1)
            def test_set(): assert by_mode.VALUE == "set"
        """,
        test_c="import by_rank, pytest\n@pytest.mark.ranks(2)\ndef test_own(rank): assert by_rank.VALUE == str(rank)",
    )
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "site-packages"), prepend=":")
    done, results = run()
    assert_ends(results, {"unset": "passed", "set": "passed", "own": "passed"})
    done.stdout.fnmatch_lines(["rankwise: 1 passed tests needed new interpreters*reads RANK at import*"])


def test_a_check_has_other_hash_seeds_on_its_ranks_too(tmp_path):
    (tmp_path / "case.py").write_text(
        "import torch\n"
        "def build():\n"
        "    torch.manual_seed(hash('text') % 2**32)\n"
        "    return torch.nn.Linear(4, 4)\n"
        "inputs = lambda: [torch.randn(2, 4)]\n"
    )
    flags = ["--mesh=dp=2", "--backend=eager", "--ac=none", "--dynamic=off"]
    _, verdict = with_json(tmp_path, "check", tmp_path / "case.py", *flags, hash_seed="")
    assert (verdict["verdict"], verdict["stage"]) == ("mismatch", "parallel")


def test_a_run_with_no_marked_test_starts_no_parent(pytester, run):
    pytester.makepyfile("import psutil\ndef test_it(): assert psutil.Process().children() == []")
    assert_ends(run()[1], {"it": "passed"})
