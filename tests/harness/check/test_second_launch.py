"""`check`, `explain` and `audit` judge what a later launch would load from the cache that the ranks share."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from commands import ROOT, rankwise, with_json
from rankwise.records.clues import SECOND_LAUNCH
from rankwise.records.known_bugs import known_bugs

CASE = Path(__file__).with_name("replicated_gain.py")
RECIPE = ["--mesh=tp=2", "--ac=none"]
BUG = known_bugs()["rank-missing-from-cache-key"]
needs_the_bug = pytest.mark.skipif(
    not BUG.affects(version("torch")), reason="the case shows a bug that this torch lacks"
)


@needs_the_bug
def test_the_cache_is_named_as_the_cause(command, tmp_path):
    status, text = command("", "check", CASE, *RECIPE, "--json", tmp_path / "out.json")
    verdict = json.loads((tmp_path / "out.json").read_text())
    assert (status, verdict["verdict"], verdict["where"].endswith("in a second launch")) == (1, "mismatch", True), text
    assert (SECOND_LAUNCH in verdict["notes"], "looks like a known bug" in text) == (True, True)


@pytest.mark.parametrize("way_round", ["sharded", "no-cache", pytest.param("own-caches", marks=pytest.mark.periodic)])
def test_each_workaround_passes(command, tmp_path, monkeypatch, way_round):
    monkeypatch.setenv("CACHES", str(tmp_path))
    status, text = command(way_round, "check", CASE, *RECIPE)
    assert (status, SECOND_LAUNCH in text) == (0, False), text


@pytest.mark.periodic
@needs_the_bug
def test_explain_keeps_the_fault_and_its_script_launches_twice(tmp_path):
    done, found = with_json(tmp_path, "explain", CASE, *RECIPE, "--repro", tmp_path / "repro.py")
    assert (found["first_bad_backend"], found["culprit"], bool(found["known_bugs"])) == ("inductor", None, True)
    script = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert ("the first launch is right" in script.stdout, "FAULT: output" in script.stderr) == (True, True), done.stdout


@pytest.mark.parametrize(
    ("way_round", "status"),
    [pytest.param("", 1, marks=needs_the_bug), pytest.param("sharded", 0, marks=pytest.mark.periodic)],
)
def test_an_audit_launches_again(tmp_path, way_round, status):
    command = [sys.executable, ROOT / "tests/support/fork_ranks.py", 2, CASE]
    done = rankwise("audit", "--", *command, cwd=tmp_path, env=os.environ | {"MISTAKE": way_round})
    assert (done.returncode, SECOND_LAUNCH in done.stdout) == (status, bool(status)), done.stdout + done.stderr
