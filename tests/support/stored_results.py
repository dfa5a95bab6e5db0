"""Results files for tests."""

import json

# Format version 1, as stored. Every later release must read it.
STORED = (
    '{"schema": 1, "test": "t.py::a", "outcome": "failed", "torch": "2.13.0", "run": "r", "seconds": 1.5,'
    ' "at": "2026-12-25T14:00:00.000+00:00", "signature": "KeyError", "message": "rank 1: KeyError",'
    ' "failing_rank": 1, "backend": "gloo", "devices": ["cpu", "cpu"], "torch_paths": [], "disabled": false,'
    ' "rerun": "pytest t.py::a", "details": null}\n'
)


def line(**fields):
    """`STORED` with some other fields."""
    return json.dumps(json.loads(STORED) | fields) + "\n"


def write_results(path, rows, day=1):
    """One run's file. A row is a test, its outcome, and perhaps a dict of further fields."""
    common = {"run": path.name, "at": f"2026-12-2{day}"}
    path.write_text("".join(line(**common | dict(*more), test=test, outcome=outcome) for test, outcome, *more in rows))
    return path
