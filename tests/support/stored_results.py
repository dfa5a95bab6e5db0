"""Results files for tests."""

import json

from commands import rankwise

# Format version 1, as stored. Every later release must read it.
STORED = (
    '{"schema": 1, "test": "t.py::a", "outcome": "failed", "torch": "2.13.0", "run": "r", "seconds": 1.5,'
    ' "at": "2026-12-25T14:00:00.000+00:00", "signature": "KeyError", "message": "rank 1: KeyError",'
    ' "failing_rank": 1, "backend": "gloo", "devices": ["cpu", "cpu"], "torch_paths": [], "disabled": false,'
    ' "rerun": "pytest t.py::a", "details": null}\n'
)


def report(folder, before, after, *flags):
    for run, (name, rows) in enumerate({"before": before, "after": after}.items()):
        common = json.loads(STORED) | {"run": name, "at": f"2026-12-2{run}"}
        lines = [json.dumps(common | {"test": test, "outcome": outcome} | dict(*more)) for test, outcome, *more in rows]
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return rankwise("report", "after", "--against", "before", *flags, cwd=folder)
