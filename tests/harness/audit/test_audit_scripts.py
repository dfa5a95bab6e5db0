"""`rankwise audit` on scripts as people write them. scripts/expected.toml has the right answers."""

import itertools
import socketserver
import sys
import threading

import pytest

from audits import GROUPS, SCRIPTS, assert_gets_its_answer, audit
from marks import on_2_13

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
CASES = [
    pytest.param(
        name,
        expected,
        id=name,
        marks=[pytest.mark.periodic] * (name not in BY_DEFAULT) + [on_2_13] * ("torch_bug" in expected),
    )
    for group, own in GROUPS.items()
    if group != "deepspeed"
    for name, expected in own.items()
]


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
