"""`rankwise audit` on scripts as people write them. scripts/expected.toml has the right answers."""

import itertools
import socketserver
import sys
import threading

import pytest

from audits import GROUPS, SCRIPTS, assert_gets_its_answer, audit
from marks import on_2_13
from rankwise.audit.options import CheckName

# Between them, these make every kind of run but that of confirmation.
BY_DEFAULT = {
    "healthy-everything": [
        "as given",
        "epochs shortened",
        "compile off",
        "recomputation off",
        "randomness off",
        "against",
        "stopped after a save",
        "resumed",
    ],
    "wrong-backward": [
        "as given",
        "against",
        "weights nudged",
        "as given, tapping modules",
        "against, tapping modules",
    ],
    "healthy-fused-slices": ["as given", "following activations", "against", "against, aligned"],
    "dies-behind-a-pipe": ["as given"],
}
# For each check, a script that it must fail.
FAULTY = {
    "finite": "never-initialised",
    "optimizer": "zeroed-before-step",
    "replicas": "reloads-best",
    "data": "same-rows",
    "compile": "compile-fell-back",
    "recompute": "recomputed-dropout",
    "start": "pretrained-not-loaded",
    "reference": "wrong-backward",
    "resume": "resume-loses-the-scaler",
    "resume-data": "resume-skips-an-epoch",
}
CASES = [
    pytest.param(
        name,
        expected,
        id=name,
        marks=[pytest.mark.periodic] * (name not in {*BY_DEFAULT, *FAULTY.values()})
        + [on_2_13] * ("torch_bug" in expected),
    )
    for group, own in GROUPS.items()
    if group != "deepspeed"
    for name, expected in own.items()
]


def test_each_check_has_a_faulty_script_by_default():
    answers = {name: expected for own in GROUPS.values() for name, expected in own.items()}
    assert [answers[name]["fails"] for name in FAULTY.values()] == [[check] for check in CheckName]


@pytest.mark.parametrize(("name", "expected"), CASES)
def test_each_script_gets_its_answer(tmp_path, descendants, name, expected):
    verdict = assert_gets_its_answer(tmp_path, expected)
    assert descendants.left_after(1) == []
    if name in BY_DEFAULT:
        assert [run["name"] for run in verdict["runs"]] == BY_DEFAULT[name]


@pytest.mark.periodic
def test_a_fault_that_comes_and_goes_is_confirmed(tmp_path, monkeypatch):
    numbers = itertools.count()

    class Counter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(str(min(next(numbers), 1)).encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Counter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("COUNTER_PORT", str(server.server_address[1]))
        script = [sys.executable, str(SCRIPTS / "by_hand.py")]
        done, verdict = audit(tmp_path, "--allow-network", "--against", " ".join(script), "--", *script, "flaky")
        server.shutdown()
    assert (verdict["verdict"], verdict["step"], verdict["findings"][0]["name"]) == ("mismatch", 2, "up.weight"), (
        done.stdout
    )
    assert sum(run["name"] == "as given, confirming" for run in verdict["runs"]) == 4
