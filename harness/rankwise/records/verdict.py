"""What a check found, and what it proved."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rankwise.records.mesh import name_ranks

SCHEMA = 1
Kind = Literal["pass", "mismatch", "error", "recompile", "uncompiled", "nondeterministic", "hang", "crash"]
Stage = Literal["reference", "parallel", "compiled"]
_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """One tensor that disagrees. The figures are RMS errors, relative to the tensor's own size."""

    kind: str
    name: str
    ranks: tuple[int, ...]
    error: float | None = None
    allowed: float | None = None
    eager: float | None = None
    words: str = ""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}".strip()

    def __str__(self) -> str:
        figures = ""
        if self.error is not None:
            figures = f"error {self.error:.1e}   allowed {self.allowed:.1e}   (eager: {self.eager:.1e})"
        return "   ".join(filter(None, [self.label, figures, self.words]))


@dataclass(frozen=True)
class Proof:
    """Evidence that the check was not empty. Counts of graphs are the largest on any rank."""

    calls: int = 0
    tensors: int = 0
    graphs: int = 0
    graph_breaks: int = 0
    symbolic_dims: int = 0
    dynamic_shapes: Literal["off", "proven", "not exercised"] = "off"
    tp_parameters: int = 0
    recomputed: bool = False
    worst: Finding | None = None
    device_executions: int = 0
    fallbacks: tuple[str, ...] = ()


@dataclass(frozen=True)
class StepRecord:
    stage: Stage
    step: int
    loss: float
    # The largest gradient error of the step, as a fraction of what is allowed.
    error_ratio: float


@dataclass(frozen=True)
class Location:
    module: str
    what: str
    source: str | None

    def __str__(self) -> str:
        module = f"module {self.module}" if self.module else "the model's own forward"
        return f"first wrong: the {self.what} of {module}" + (f", {self.source}" if self.source else "")


@dataclass(frozen=True)
class Verdict:
    """The result of a check. `str()` gives the account that the terminal shows."""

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

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}

    @property
    def headline(self) -> str:
        if self.passed:
            return f"pass on torch {self.torch}, mesh {self.recipe.get('mesh')}, {self.ranks_backend}"
        backend = f" ({self.recipe.get('backend')})" if self.stage == "compiled" else ""
        parts = [
            f"{self.verdict} in the {self.stage} stage{backend}",
            self.where,
            self.ranks and name_ranks(self.ranks),
        ]
        return ", ".join(part for part in parts if part)

    def __str__(self) -> str:
        body = self._proven() if self.passed else self._found()
        if self.too_noisy and self.passed:
            more = f", and {len(self.too_noisy) - _SHOWN} more" * (len(self.too_noisy) > _SHOWN)
            body.append(f"too noisy to rule out a small error: {', '.join(self.too_noisy[:_SHOWN])}{more}")
        return "\n  ".join([self.headline, *body, *self.notes])

    def _found(self) -> list[str]:
        lines = [*self.message.splitlines()[:12], *([f"at {self.user_line}"] if self.user_line else [])]
        lines += map(str, self.findings[:_SHOWN])
        if self.findings:
            wrong = {finding.kind for finding in self.findings}
            rest = [f"and {len(self.findings) - _SHOWN} more"] * (len(self.findings) > _SHOWN)
            if wrong <= {"grad", "input grad", "buffer"}:
                rest.append("the outputs agree")
            lines += ["; ".join(rest)] * bool(rest)
        return lines

    def _proven(self) -> list[str]:
        proof = self.proof
        lines = [f"{proof.tensors} tensors compared in {proof.calls} call{'s' * (proof.calls != 1)}"]
        if proof.worst:
            lines.append(f"closest to its limit: {proof.worst}")
        if proof.graphs:
            lines.append(
                f"graphs executed: {proof.graphs} ({self.recipe.get('backend')}); graph breaks: {proof.graph_breaks};"
                f" symbolic dimensions: {proof.symbolic_dims}; dynamic shapes: {proof.dynamic_shapes}"
            )
        applied = [f"{proof.tp_parameters} parameters are DTensors on tp"] * bool(proof.tp_parameters)
        applied += ["activations were recomputed"] * proof.recomputed
        if device := self.recipe.get("device"):
            applied.append(f"{device} executed {proof.device_executions} computations")
        return lines + ["; ".join(applied)] * bool(applied)
