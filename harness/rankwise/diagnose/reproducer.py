"""Write a script that shows the fault with torch alone, and run it before it is offered."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import tokenize
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import cast

from rankwise.diagnose.trials import CheckConfig
from rankwise.diagnose.work import CaseSummary
from rankwise.parity.layout import Layout
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend
from rankwise.records.clues import Clue
from rankwise.records.files import template
from rankwise.records.signature import signature
from rankwise.records.verdict import Verdict
from rankwise.runner.source import CaseSource

# In the trial run, importing rankwise fails as it would where it is not installed.
_BLOCKER = "raise ImportError('a reproducer must not need rankwise')\n"
# For a finding with no measured error, such as a NaN: above bfloat16's usual rounding.
_THRESHOLD_WITHOUT_FIGURES = 0.02


def write_script(config: CheckConfig, verdict: Verdict, summary: CaseSummary) -> str:
    """The text of a script that should show this verdict."""
    from rankwise.parity.runs.calls import loss_weight
    from rankwise.parity.runs.moved import move_weights

    recipe = config.recipe
    layout = Layout.of(recipe)
    done = verdict.proof.by_case
    if verdict.proof.moved_weights:
        recipe = replace(recipe, steps=0)
    data_ranks = range(layout.data_ranks if verdict.proof.weighted_losses else 0)
    finding = verdict.findings[0] if verdict.findings else None
    threshold = _THRESHOLD_WITHOUT_FIGURES
    if finding and finding.error and finding.allowed:
        threshold = (finding.error * finding.allowed) ** 0.5  # Half-way from rounding to the fault, on a log scale.
    return template(__package__, "reproducer.py.jinja").render(
        case=_source_of(config.source).strip().replace("__name__ ==", "False and __name__ =="),
        recipe=recipe,
        layout=layout,
        mesh_shape=tuple(layout.axes.values()),
        mesh_axes=tuple(layout.axes),
        verdict=verdict,
        finding=finding,
        threshold=f"{threshold:.1e}",
        loss_weights=[loss_weight(rank, layout.data_ranks) for rank in data_ranks],
        move_weights=inspect.getsource(move_weights) if verdict.proof.moved_weights else "",
        hooks=summary.hooks,
        blocks=summary.blocks,
        calls=[number - 1 for number in config.source.calls],
        sharding=None if "sharded" in done else layout.sharding(recipe),
        ac="none" if "checkpointed" in done else verdict.recipe["ac"],
        launches=2 if Clue.SHARED_CACHE in verdict.clues else 1,
        scope="inner" if "sharded" in done and recipe.compile_scope == "block" else recipe.compile_scope,
        backend=None if "compiled" in done else repr(verdict.recipe["backend"]),
        group_backend=BACKEND_CONFIGS[cast(Backend, verdict.ranks_backend)],
    )


def _source_of(source: CaseSource) -> str:
    if source.hub_name is None:
        with tokenize.open(source.path) as file:
            return file.read()
    name = str(Path(source.hub_name).absolute()) if Path(source.hub_name).is_dir() else source.hub_name
    adapter = files("rankwise.models").joinpath("hf_model.py").read_text(encoding="utf-8")
    hooks = "build, inputs, parallelize = HUB.build, HUB.inputs, HUB.parallelize"
    return f"{adapter}\n\nHUB = HubModel({name!r}, {source.layers}, {source.shapes})\n{hooks}"


def shows_fault(script: str, verdict: Verdict, seconds: float) -> bool:
    """Whether the script fails as the verdict says, when it runs where rankwise cannot be imported."""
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
        shown = f"FAULT: {verdict.findings[0].label}" in output
    else:
        signs = {"crash": "ProcessExitedException", "hang": "Timed out"}
        shown = signs.get(verdict.verdict, f"FAULT: {verdict.verdict}") in output
    return process.returncode != 0 and shown
