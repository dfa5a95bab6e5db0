"""One cause of an operator's failures: its signature, its diagnosis and its script."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Self

import torch

from rankwise.internals.modes import source_of_no_randomness
from rankwise.judge.rule import FULL, HALF
from rankwise.operators.engine.fault import Fault, Search
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.engine.script import device_of, script_for, source_of
from rankwise.operators.outcome import COLLECTIVES_DIFFER
from rankwise.operators.placing import PARTIAL, place
from rankwise.operators.single.culprit import find_culprit
from rankwise.operators.single.sample import Sample, source_text
from rankwise.operators.single.samples import samples_of
from rankwise.operators.single.trial import OperatorTrial
from rankwise.ranks.protocol import Backend
from rankwise.records.files import template
from rankwise.records.findings import Reason, TensorKind
from rankwise.records.known_bugs import KnownBug, bug_of_operator

_MAX_REDUCTIONS = {"parallel": 60, "compiled": 2}


@dataclass(frozen=True, kw_only=True)
class OperatorFault(Fault[OperatorTrial]):
    operator: str
    # The ATen operator that goes wrong first.
    culprit: str | None = None
    needs_dynamic: bool = False

    @property
    def signature(self) -> str:
        outcome = self.outcome
        parts = [outcome.symptom]
        if self.culprit or outcome.kind != "error" or outcome.symptom == COLLECTIVES_DIFFER:
            parts.append(f"from {self.culprit or self.operator}")
        if outcome.kind == "mismatch":
            parts.append(f"with {' and '.join(self.trial.traits(self.options.mesh))}")
        if self.earlier:
            parts.append("after another call")
        return f"{outcome.kind} in the {outcome.stage} stage: {' '.join(parts)}"

    @property
    def likely_cause(self) -> Hashable:
        """One error has one cause. Wrong values under different kinds of placement may have several."""
        traits = self.trial.traits(self.options.mesh) if self.outcome.kind == "mismatch" else ()
        return self.outcome.stage, self.outcome.symptom, traits

    @property
    def known_bug(self) -> KnownBug | None:
        return bug_of_operator(self.signature, version("torch"))

    @property
    def description(self) -> list[str]:
        notes = [f"smallest: {self.trial}", *(f"only after: {trial}" for trial in self.earlier[:3])]
        if self.culprit:
            notes.append(f"first wrong: {self.culprit}")
        if self.needs_dynamic:
            notes.append("it passes with static shapes")
        return notes

    @property
    def max_reductions(self) -> int:
        return 0 if self._is_raised_by_some else _MAX_REDUCTIONS[self.outcome.stage]

    @property
    def _is_raised_by_some(self) -> bool:
        """Stored signatures of such an error have no culprit, and a smaller sample may raise it on all ranks."""
        return bool(self.outcome.raised_in) and len(self.outcome.ranks) < self.options.mesh.world_size

    @property
    def details(self) -> dict[str, Any]:
        return {"culprit": self.culprit}

    def prepare(self, runner: TrialRunner) -> None:
        if self.trial.samples[0].prelude:
            samples_of(self.operator, self.options.seed, runner.device)  # It defines what the prelude names.

    def diagnosed(self) -> Search[Self]:
        if self.outcome.needs_new_ranks or self._is_raised_by_some:
            return self
        if self.outcome.stage == "parallel":
            outcome = yield functools.partial(find_culprit, self.trial)
            return replace(self, culprit=outcome.message if outcome.kind == "mismatch" else None)
        if self.trial.is_dynamic:
            outcome = yield replace(self.trial, is_dynamic=False).run
            return replace(self, needs_dynamic=outcome.kind == "pass")
        return self

    def script(self, ranks_backend: Backend) -> str:
        outcome, last = self.outcome, self.trial.samples[0]
        trials = [*self.earlier, self.trial]
        backend = self.options.backend if outcome.stage == "compiled" else None
        first_wrong = outcome.findings[0] if outcome.findings else None
        is_half = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in last.tensors)
        if first_wrong is None:
            compares = ""
        else:
            compares = "shards" if first_wrong.reason in (Reason.LOCAL_SHAPE, Reason.INCOMPLETE) else "values"
        has_partial = any(PARTIAL in placed for trial in trials for placed in trial.placements)
        device = device_of(ranks_backend)
        check = template(__package__, "check.py.jinja").render(
            prelude=last.prelude,
            place=source_of(place).partition("\n")[2] if has_partial else "",
            no_randomness=source_of_no_randomness() if last.randomness_off and not backend else "",
            # A random output's shape and dtype still count.
            random_outputs=list(outcome.random_outputs) if first_wrong and not outcome.has_wrong_metadata else [],
            mesh=tuple(size for _, size in self.options.mesh.axes),
            device=device,
            backend=backend,
            trials=trials,
            # Where ranks were lost, nobody said in which pass.
            backward=outcome.in_backward if outcome.where else any(each.requires_grad for each in last.tensors),
            gradient_dim=self.trial.gradient_dim,
            changes_inputs=first_wrong is not None and first_wrong.kind == TensorKind.BUFFER,
            compares=compares,
            tolerance=(HALF if is_half else FULL).floor,
            tensors=functools.partial(_tensors, device=device),
            placements=lambda trial: ", ".join(f"[{', '.join(placed)}]" for placed in trial.placements),
        )
        return script_for(self.signature, check, outcome, self.options, ranks_backend)


def _tensors(sample: Sample, device: str) -> str:
    where = "" if device == "cpu" else f', device="{device}"'

    def one(tensor: torch.Tensor) -> str:
        gradient = ", requires_grad=True" if tensor.requires_grad else ""
        return f"torch.tensor({source_text(tensor.tolist())}, dtype={tensor.dtype}{where}{gradient})"

    return ", ".join(map(one, sample.tensors))
