"""A verdict: what a check found, and the evidence that it really checked something."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rankwise.records.findings import Finding, TensorKind
from rankwise.records.mesh import MeshShape, name_ranks
from rankwise.records.patterns import Pattern
from rankwise.records.usage import Usage

SCHEMA = 1
# What stands for the ranks' backend in a simulation.
SIMULATED = "simulated"
Kind = Literal[
    "pass",
    "mismatch",
    "error",
    "recompile",
    "uncompiled",
    "nondeterministic",
    "hang",
    "crash",
    "incomplete",
    "oversized",
]
Stage = Literal["reference", "parallel", "compiled"]
# How many findings, names or warnings the text of a verdict shows. Its JSON has all.
_SHOWN = 4
_SHOWN_MESSAGE_LINES = 12


@dataclass(frozen=True)
class Proof:
    """Evidence that the check was not empty. Counts of graphs are the largest on any rank."""

    calls: int = 0
    tensors: int = 0
    graphs: int = 0
    graph_breaks: int = 0
    symbolic_dims: int = 0
    dynamic_shapes: Literal["off", "proven", "not exercised"] = "off"
    # How many parameters the case has cut, along tp or another axis of its own.
    tp_parameters: int = 0
    recomputed: bool = False
    worst: Finding | None = None
    device_executions: int = 0
    fallbacks: tuple[str, ...] = ()
    tp_inputs: int = 0
    # The backends that compiled the graphs.
    backends: tuple[str, ...] = ()
    # Which of sharded, checkpointed and compiled the case did itself, in place of the recipe.
    by_case: tuple[str, ...] = ()
    # Whether the dp ranks' losses got different weights, since ranks had the same batch.
    weighted_losses: bool = False
    # Whether the calls were made on moved weights, since gradients were zero. A pass was also made on those.
    moved_weights: bool = False
    # Whether the calls were also made on what a later launch would load from the compile cache.
    second_launch: bool = False
    # The outermost modules with parameters that no call has used.
    never_ran: tuple[str, ...] = ()
    # How many of `tp_parameters` are plain slices, and no DTensors.
    plain_slices: int = 0


@dataclass(frozen=True)
class StepRecord:
    """One optimizer step of one stage."""

    stage: Stage
    step: int
    loss: float
    # The largest gradient error of the step, as a fraction of what is allowed.
    error_ratio: float


@dataclass(frozen=True)
class Location:
    """The first module that goes wrong, what goes wrong there, and the `file:line` that stands for it."""

    module: str
    what: str
    source: str | None = None

    def __str__(self) -> str:
        module = f"module {self.module}" if self.module else "the model's own forward"
        return f"first wrong: the {self.what} of {module}" + (f", {self.source}" if self.source else "")


@dataclass(frozen=True)
class Verdict:
    """The result of a check. `str()` gives the text that the terminal shows.

    A subclass may add fields, which `as_json` then includes, and override `headline`, `pass_lines` and
    `failure_lines`.
    """

    verdict: Kind
    stage: Stage | None = None
    # Which call or step, on what input.
    where: str = ""
    step: int | None = None
    call: int | None = None
    ranks: tuple[int, ...] = ()
    first_rank: int | None = None
    # The error's type and text, the failed guard, the graph break, or who waits for whom.
    message: str = ""
    detail: str = ""
    user_line: str | None = None
    findings: tuple[Finding, ...] = ()
    too_noisy: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    proof: Proof = Proof()
    steps: tuple[StepRecord, ...] = ()
    recipe: dict[str, Any] = field(default_factory=dict)
    torch: str = ""
    ranks_backend: str = ""
    patterns: tuple[Pattern, ...] = ()
    ignored: tuple[str, ...] = ()
    # What torch warned of in the failing call.
    warnings: tuple[str, ...] = ()
    # For an error: each `path/in/torch.py:function` in its traceback.
    frames: tuple[str, ...] = ()
    # What the check saw happen that points to a known bug. known_bugs.toml matches these texts.
    clues: tuple[str, ...] = ()
    # What the stages that agreed have sent and held.
    usage: Usage | None = None
    # Of a simulation: the ranks that ran.
    simulated: tuple[int, ...] | None = None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def as_json(self) -> dict[str, Any]:
        stored = {"schema": SCHEMA, **asdict(self)}
        stored["findings"] = [finding.as_json() for finding in self.findings]
        stored["patterns"] = [pattern.as_json() for pattern in self.patterns]
        stored["proof"]["worst"] = self.proof.worst and self.proof.worst.as_json()
        return stored

    def stored_usage(self) -> list[dict[str, Any]]:
        """What a result keeps as its `usage`. A check that failed on its way has measured only some calls."""
        if not (self.usage and self.verdict in ("pass", "oversized")):
            return []
        return [
            {"backend": self.backend, "mesh": self.recipe.get("mesh"), **json.loads(json.dumps(asdict(self.usage)))}
        ]

    @property
    def backend(self) -> str:
        return ", ".join(self.proof.backends) or str(self.recipe.get("backend", "no graph"))

    @property
    def headline(self) -> str:
        simulation = ""
        if self.simulated:
            size = MeshShape.parse(self.recipe["mesh"]).world_size
            simulation = f"simulated on {len(self.simulated)} of {size} ranks: no values were compared"
        if self.passed:
            mesh = self.recipe.get("mesh") and f"mesh {self.recipe['mesh']}"
            return ", ".join(filter(None, [f"pass on torch {self.torch}", mesh, simulation or self.ranks_backend]))
        backend = f" ({self.backend})" if self.stage == "compiled" else ""
        parts = [
            f"{self.verdict} in the {self.stage} stage{backend}",
            self.where,
            self.ranks and name_ranks(self.ranks),
            simulation,
        ]
        return ", ".join(part for part in parts if part)

    def __str__(self) -> str:
        lines = [self.headline, *(self.pass_lines() if self.passed else self.failure_lines())]
        if self.usage and self.verdict in ("pass", "oversized"):
            lines += self.usage.lines()
        if self.too_noisy and self.passed:
            lines.append(f"too noisy to rule out a small error: {_some(self.too_noisy)}")
        if self.ignored:
            lines.append(f"ignored: {_some(self.ignored)}")
        return "\n  ".join([*lines, *self.notes])

    @property
    def outputs_agree(self) -> bool:
        """Whether the outputs were compared, and all that is wrong comes after them."""
        after_forward = (TensorKind.GRAD, TensorKind.INPUT_GRAD, TensorKind.BUFFER, TensorKind.WRITTEN)
        return bool(self.findings) and all(finding.kind in after_forward for finding in self.findings)

    def failure_lines(self) -> list[str]:
        """What was found, for the text below the headline."""
        lines = self.message.splitlines()[:_SHOWN_MESSAGE_LINES]
        if self.user_line:
            lines.append(f"at {self.user_line}")
        lines += [pattern.text for pattern in self.patterns]
        lines += map(str, self.findings[:_SHOWN])
        rest = []
        if len(self.findings) > _SHOWN:
            rest.append(f"and {len(self.findings) - _SHOWN} more")
        if self.outputs_agree:
            rest.append("the outputs agree")
        if rest:
            lines.append("; ".join(rest))
        return lines + [f"torch warned: {warning}" for warning in self.warnings[:_SHOWN]]

    def pass_lines(self) -> list[str]:
        """What was compared and what was in effect, for the text below the headline."""
        proof = self.proof
        calls = f"{proof.calls} call{'' if proof.calls == 1 else 's'}"
        found = "those ranks issue the same collectives" if self.simulated else f"{proof.tensors} tensors compared"
        lines = [f"{found} in {calls}"]
        if proof.worst:
            lines.append(f"closest to its limit: {proof.worst}")
        if proof.graphs:
            lines.append(
                f"graphs executed: {proof.graphs} ({self.backend}); graph breaks: {proof.graph_breaks};"
                f" symbolic dimensions: {proof.symbolic_dims}; dynamic shapes: {proof.dynamic_shapes}"
            )
        applied = []
        mesh = MeshShape.parse(self.recipe.get("mesh") or "tp=2")
        axes = " and ".join(name for name, size in mesh.axes if size > 1 and name not in ("replicate", "dp")) or "tp"
        counts = {"DTensors": proof.tp_parameters - proof.plain_slices, "plain slices": proof.plain_slices}
        applied += [f"{count} parameters are {kind} on {axes}" for kind, count in counts.items() if count]
        if proof.tp_inputs and not proof.tp_parameters:
            applied.append(f"only inputs are DTensors on {axes}")
        if proof.recomputed:
            applied.append("activations were recomputed")
        if proof.second_launch:
            applied.append("a second launch agrees")
        if device := self.recipe.get("device"):
            applied.append(f"{device} executed {proof.device_executions} computations")
        if applied:
            lines.append("; ".join(applied))
        if proof.never_ran:
            lines.append(f"never ran, and so not checked: {_some(proof.never_ran)}")
        return lines


def _some(names: tuple[str, ...]) -> str:
    shown = ", ".join(names[:_SHOWN])
    return f"{shown}, and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown
