"""A unit test starts no process. That is what keeps `make quick` quick."""

import multiprocessing
import sys

import pytest

STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"}
ADVICE = "a unit test starts no process: move it to tests/harness"
in_unit_test = False


def refuse_processes(event, arguments):
    if in_unit_test and event in STARTS_A_PROCESS:
        pytest.fail(f"{ADVICE} ({event})")


sys.addaudithook(refuse_processes)


@pytest.fixture(autouse=True)
def _no_process(request, monkeypatch):
    if request.node.get_closest_marker("ranks"):
        pytest.fail(f"{ADVICE} (the ranks marker)")
    monkeypatch.setattr(sys.modules[__name__], "in_unit_test", True)
    # Its `spawn` method raises no audit event.
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail(ADVICE))
