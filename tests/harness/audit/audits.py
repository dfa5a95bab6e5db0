"""Run `rankwise audit` as a user does."""

import json
from pathlib import Path

from commands import rankwise

SCRIPTS = Path(__file__).with_name("scripts")


def audit(folder, *arguments):
    done = rankwise("audit", "--json=verdict.json", *arguments, cwd=folder)
    file = folder / "verdict.json"
    assert file.exists() == (done.returncode != 2), done.stderr
    return done, json.loads(file.read_text()) if file.exists() else None
