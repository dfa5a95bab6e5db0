"""The report on one operator, for the terminal, the JSON and the results file."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Protocol

from rankwise.operators.options import Options, is_case
from rankwise.operators.outcome import RANKING, Kind, Outcome
from rankwise.operators.script import script_for
from rankwise.operators.trials import Trial
from rankwise.ranks.job_result import RankLog
from rankwise.ranks.protocol import Backend
from rankwise.records.known_bugs import KnownBug, bug_of_operator
from rankwise.records.results import Result
from rankwise.records.verdict import Verdict

NOT_REPEATED = "it did not show again on fresh ranks, so its script may pass: is there a race?"
NO_BACKWARD = "backward never ran, so no gradient was compared"
_VERDICT_KEYS = ("verdict", "stage", "where", "ranks", "message", "findings", "notes")


@dataclass(frozen=True)
class OperatorFault:
    """One cause of an operator's failures, with the smallest trial that shows it."""

    operator: str
    options: Options
    trial: Trial
    outcome: Outcome
    # Calls without which it does not show, as with a stale entry in a cache.
    earlier: tuple[Trial, ...] = ()
    # The ATen operator that goes wrong first.
    culprit: str | None = None
    needs_dynamic: bool = False
    # How many trials showed it.
    trials: int = 1
    # False if fresh ranks did not show it again, as with a race.
    is_repeatable: bool = True

    @property
    def signature(self) -> str:
        """A text that is equal for one cause, whichever operator or sample shows it."""
        outcome = self.outcome
        parts = [outcome.symptom]
        if self.culprit or outcome.kind != "error":
            parts.append(f"from {self.culprit or self.operator}")
        if outcome.kind == "mismatch":
            parts.append(f"with {' and '.join(self.trial.traits(self.options.mesh))}")
        if self.earlier:
            parts.append("after another call")
        return f"{outcome.kind} in the {outcome.stage} stage: {' '.join(parts)}"

    @property
    def verdict(self) -> Verdict:
        notes = [f"smallest: {self.trial}", *(f"only after: {trial}" for trial in self.earlier[:3])]
        if self.culprit:
            notes.append(f"first wrong: {self.culprit}")
        if not self.is_repeatable:
            notes.append(NOT_REPEATED)
        if self.needs_dynamic:
            notes.append("it passes with static shapes")
        return verdict_of(self.outcome, self.options, notes, bug_of_operator(self.signature, version("torch")))

    def as_json(self, ranks_backend: Backend) -> dict[str, Any]:
        options = self.options if self.outcome.stage == "compiled" else replace(self.options, backend=None)
        script = script_for([*self.earlier, self.trial], self.outcome, options, self.signature, ranks_backend)
        return fault_as_json(self.verdict, self.signature, self.culprit, self.trials, script)


class Fault(Protocol):
    """What a report needs of a fault, whether an operator's or a program's."""

    @property
    def outcome(self) -> Outcome: ...

    @property
    def signature(self) -> str: ...

    @property
    def verdict(self) -> Verdict: ...

    def as_json(self, ranks_backend: Backend) -> dict[str, Any]: ...


def verdict_of(outcome: Outcome, options: Options, notes: list[str], bug: KnownBug | None) -> Verdict:
    """The verdict that shows one fault."""
    assert outcome.kind != "unsupported"
    if bug:
        notes = [*notes, f"looks like the known bug {bug.name} (torch {bug.versions}) {bug.link}".rstrip()]
    return Verdict(
        outcome.kind,
        outcome.stage,
        outcome.where,
        ranks=outcome.ranks,
        message="\n".join(outcome.message.splitlines()[:2]),
        detail=outcome.detail,
        findings=outcome.findings,
        notes=tuple(notes),
        recipe={"mesh": str(options.mesh), "backend": options.backend},
        torch=version("torch"),
    )


def fault_as_json(verdict: Verdict, signature: str, culprit: str | None, trials: int, script: str) -> dict[str, Any]:
    shared = {name: value for name, value in verdict.as_json().items() if name in _VERDICT_KEYS}
    own = {"signature": signature, "culprit": culprit, "trials": trials, "script": script}
    return shared | own | {"text": str(verdict)}


@dataclass(frozen=True)
class Report:
    """All that was found out about one operator, or about a run of random programs."""

    name: str
    options: Options
    # How the trials ended on the long-lived ranks.
    counts: Counter[Kind]
    faults: tuple[Fault, ...]
    # The crashes that fresh ranks did not repeat.
    unconfirmed: tuple[str, ...]
    # What passing trials did not compare, and how many of them.
    unjudged: Counter[str]
    ran_backward: bool
    # The first error with which torch declined a trial.
    declined: str
    seconds: float
    logs: Sequence[RankLog]
    # The digest of a case file, as it was before the first trial.
    case_digest: str | None
    # The digest of each of the user's files that the ranks imported.
    imports: dict[str, str]

    @property
    def verdict(self) -> Kind:
        kinds = {fault.outcome.kind for fault in self.faults} | ({"pass"} if self.counts["pass"] else set())
        return next((kind for kind in RANKING if kind in kinds), "unsupported")

    @property
    def notes(self) -> list[str]:
        notes = [f"not compared in {count} trials: {what}" for what, count in self.unjudged.items()]
        notes += [f"seen once, but not on fresh ranks: {what}" for what in self.unconfirmed]
        if self.verdict == "pass" and not self.ran_backward:
            notes.append(NO_BACKWARD)
        if self.verdict == "unsupported":
            nothing = "no sample takes a second size" if self.options.is_dynamic else "no sample has a tensor to place"
            notes.append(self.declined.partition("\n")[0][:200] or nothing)
        return notes

    def as_result(self, run: str) -> Result:
        faults = sorted(self.faults, key=lambda fault: (RANKING.index(fault.outcome.kind), fault.signature))
        ranks_backend = self.logs[0].config.backend
        details: dict[str, Any] = {
            "verdict": self.verdict,
            "trials": self.counts.total(),
            "outcomes": dict(self.counts),
            "notes": self.notes,
            "faults": [fault.as_json(ranks_backend) for fault in faults],
            "flags": self.options.flags(),
        }
        named = "" if self.options.programs else f"{shlex.quote(self.name)} "
        if is_case(self.name):
            details |= {"case_sha256": self.case_digest, "imports": self.imports}
        return Result(
            self.options.result_name(self.name),
            "failed" if faults else "passed" if self.verdict == "pass" else "skipped",
            version("torch"),
            run,
            seconds=round(self.seconds, 3),
            # With all causes in it, a report shows a new one beside an old one as a change.
            signature="; ".join(fault.signature for fault in faults) or None,
            message="\n".join([*(str(fault.verdict) for fault in faults), *self.notes]),
            failing_rank=next((rank for fault in faults for rank in fault.outcome.ranks), None),
            backend=ranks_backend,
            devices=[log.config.device for log in self.logs],
            torch_paths=sorted({log.torch_path for log in self.logs if log.torch_path}),
            rerun=f"rankwise ops {named}{self.options.flags()}",
            details=details,
        )
