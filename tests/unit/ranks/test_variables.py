import os
import sys

from rankwise.ranks.variables import ReadVariables


def test_only_variables_that_were_asked_for_go_stale(monkeypatch):
    monkeypatch.setenv("COPIED", "1")
    variables = ReadVariables()
    try:
        os.environ.copy()
        os.environ.get("ASKED_FOR")
    finally:
        variables.stop()
    changes = {"COPIED": "2", "ASKED_FOR": "2", "OMP_WAIT_POLICY": sys.version}
    assert variables.stale_in(os.environ | changes) == ["ASKED_FOR", "OMP_WAIT_POLICY"]
