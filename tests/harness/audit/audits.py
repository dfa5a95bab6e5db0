"""Run `rankwise audit` as a user does."""

import json
import os
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

from commands import ROOT, rankwise

SCRIPTS = Path(__file__).with_name("scripts")
GROUPS = tomllib.loads((SCRIPTS / "expected.toml").read_text())


def audit(folder, *arguments, **options):
    """The finished process, and its JSON if it wrote any."""
    done = rankwise("audit", "--json=verdict.json", *arguments, cwd=folder, **options)
    file = folder / "verdict.json"
    return done, json.loads(file.read_text()) if file.exists() else None


def assert_gets_its_answer(folder, expected, python=sys.executable):
    """`expected` is an entry of scripts/expected.toml. It gives the verdict."""
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    launcher = shutil.copy(ROOT / "tests" / "support" / "fork_ranks.py", folder)
    line = re.sub(
        r"\bT(\d)\b|torchrun --master-addr \S+",
        lambda m: f"python {Path(launcher).name} {m[1] or 1}",
        expected["audit"],
    )
    path = os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])
    done, verdict = audit(folder, *shlex.split(line), env=os.environ | {"PATH": path})

    text = done.stdout + done.stderr
    assert done.returncode in expected.get("status", [int("fails" in expected)]), text
    checks = verdict["checks"] if verdict else {}
    if "fails" in expected:
        causes = [checks[name]["cause"] for name in expected["fails"] if checks[name]["result"] == "mismatch"]
        assert causes and expected.get("cause", causes[0]) in causes, text
    for key, result in (("passes", "pass"), ("unchecked", "not checked")):
        assert [name for name in expected.get(key, []) if checks[name]["result"] != result] == [], text
    if "place" in expected:
        assert str(verdict["place"]).startswith(expected["place"]), text
    if "names" in expected:
        assert any(expected["names"] in finding["name"] for finding in verdict["findings"]), text
    assert not expected.get("warns") or verdict["warnings"], text
    assert expected.get("says", "") in text.lower(), text
    assert "never_says" not in expected or expected["never_says"] not in text.lower(), text
    return verdict
