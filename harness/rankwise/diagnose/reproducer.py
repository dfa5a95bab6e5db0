"""Write a script that shows the fault with torch alone, and run it before it is offered."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path
from typing import cast

from rankwise.diagnose.trials import Setting
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend
from rankwise.records.files import template
from rankwise.records.signature import signature
from rankwise.records.verdict import Verdict

# In the trial run, importing rankwise fails as it would where it is not installed.
_BLOCKER = "raise ImportError('a reproducer must not need rankwise')\n"


def write_script(setting: Setting, verdict: Verdict, hooks: set[str]) -> str:
    """`hooks` are the optional names that the case defines."""
    recipe = setting.recipe
    with tokenize.open(setting.source.path) as file:
        case = file.read()
    figures = [finding for finding in verdict.findings if finding.error and finding.allowed]
    # Half-way, on a logarithmic scale, between rounding and the fault.
    threshold = max(((f.error or 0) * (f.allowed or 0)) ** 0.5 for f in figures[:1]) if figures else 0.02
    return template(__package__, "reproducer.py.jinja").render(
        case=case.strip().replace("__name__ ==", "False and __name__ =="),
        recipe=recipe,
        shape=recipe.shape,
        verdict=verdict,
        backend=repr(verdict.recipe["backend"]),
        compiles=verdict.stage == "compiled",
        parallel=verdict.stage != "reference",
        hooks=hooks,
        group_backend=BACKEND_CONFIGS[cast(Backend, verdict.ranks_backend)],
        calls=[number - 1 for number in setting.source.calls],
        threshold=f"{threshold:.1e}",
        on_gpus=verdict.ranks_backend != "gloo",
    )


def shows_fault(script: str, verdict: Verdict, seconds: float) -> bool:
    with tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
        Path(folder, "rankwise.py").write_text(_BLOCKER)
        Path(folder, "repro.py").write_text(script, encoding="utf-8")
        process = subprocess.Popen(
            [sys.executable, "repro.py"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if verdict.verdict == "error":
        shown = any(signature(line) == signature(verdict.message) for line in output.splitlines())
    elif verdict.findings:
        first = verdict.findings[0]
        shown = f"FAULT: {first.kind} {first.name if first.kind in ('grad', 'buffer') else ''}" in output
    else:
        clues = {"crash": "ProcessExitedException", "hang": "Timed out"}
        shown = clues.get(verdict.verdict, f"FAULT: {verdict.verdict}") in output
    return process.returncode != 0 and shown
