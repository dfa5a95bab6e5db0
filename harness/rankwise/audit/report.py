"""An audit's verdict: every check's result, what was looked at, and the text for the terminal."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from rankwise.audit.causes import Lack, Obstacle, say
from rankwise.audit.compare.known import bugs_behind_error, bugs_behind_mismatch
from rankwise.audit.data import rows
from rankwise.audit.data.epochs import is_cut
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.limits import MIN_STEPS
from rankwise.audit.options import AuditOptions, CheckName
from rankwise.audit.recording import Launch
from rankwise.audit.results import Caution, Inconclusive, NotApplicable, Passed, Problem, Result, count
from rankwise.audit.runner import Runner
from rankwise.audit.trace.trace import Trace, grouped
from rankwise.records.verdict import Proof, Verdict

Results = dict[CheckName, list[Result]]
_SHOWN_FILES = 8
_SHOWN_FINDINGS = 4
_LABEL_WIDTH = 13


class Answer(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class CheckResult:
    result: Answer
    reason: str
    # Whether the script has what the check is about. None if that was not looked at.
    applies: bool | None = True
    # Of a mismatch: the names of its `Cause` and of its hints, and its hints and findings in words.
    cause: str | None = None
    hints: tuple[str, ...] = ()
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class AuditVerdict(Verdict):
    """An `incomplete` verdict has found no fault, but lacks a check that it needs. Its `message` says which."""

    checks: Mapping[CheckName, CheckResult] = field(default_factory=dict)
    # The first wrong module's name.
    place: str | None = None
    # Such as "DDP on 2 ranks, 50 steps".
    looked_at: str = ""
    runs: tuple[Launch, ...] = ()
    files: tuple[str, ...] = ()

    @property
    def status(self) -> int:
        return {"pass": 0, "incomplete": 2}.get(self.verdict, 1)

    @property
    def headline(self) -> str:
        if self.verdict not in ("pass", "incomplete"):
            return super().headline
        backend = f", {self.ranks_backend}" if self.ranks_backend else ""
        return f"{self.verdict} on torch {self.torch}{backend}: {self.looked_at}"

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"first_bad_backend": None, "culprit": None}

    def pass_lines(self) -> list[str]:
        return self.failure_lines()

    def failure_lines(self) -> list[str]:
        if self.verdict not in ("pass", "incomplete", "mismatch"):
            return [*super().failure_lines(), *_labelled("not kept", self._files())]
        checks = self.checks.items()
        mismatches = []
        for name, each in checks:
            if each.result is Answer.MISMATCH:
                mismatches += [f"{name}: {each.reason}", *(f"  {detail}" for detail in each.details)]
        passed = [name for name, each in checks if each.result is Answer.PASS]
        return [
            *_labelled("mismatch", mismatches),
            *_labelled("looked at", [self.looked_at] if mismatches else []),
            *_labelled("passed", [", ".join(passed)] if passed else []),
            *_labelled("cannot tell", self._not_checked(applies=True)),
            *_labelled("not checked", self._not_checked(applies=False)),
            *_labelled("warning", self.warnings),
            *_labelled("not kept", self._files()),
        ]

    def _not_checked(self, applies: bool) -> list[str]:
        unchecked = [(name, each) for name, each in self.checks.items() if each.result is Answer.NOT_CHECKED]
        reasons = grouped((each.reason, name) for name, each in unchecked if bool(each.applies) == applies)
        return [f"{', '.join(names)}: {reason}" for reason, names in reasons.items()]

    def _files(self) -> list[str]:
        more = f", and {len(self.files) - _SHOWN_FILES} more" if len(self.files) > _SHOWN_FILES else ""
        return [f"{', '.join(self.files[:_SHOWN_FILES])}{more}"] if self.files else []


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if number else label:{_LABEL_WIDTH}}{line}" for number, line in enumerate(lines)]


def verdict_of(runner: Runner, results: Results, ignored: tuple[str, ...]) -> AuditVerdict:
    first = runner.first
    features = first.features
    problems = [(name, each) for name, own in results.items() for each in own if isinstance(each, Problem)]
    everything = [each for own in results.values() for each in own]
    verdict = AuditVerdict(
        "pass",
        too_noisy=runner.tally.too_noisy,
        notes=tuple(_notes(first, results)),
        proof=Proof(
            first.last_step,
            runner.tally.tensors + sum(len(own.gradients) + len(own.weights) for _, _, own in first.every_step()),
            features.graphs,
            recomputed=bool(features.recomputations),
            worst=runner.tally.worst,
            backends=tuple(sorted(features.compile_backends)),
        ),
        recipe=_recipe(runner.options),
        torch=features.torch,
        ranks_backend=features.group_backend,
        ignored=ignored,
        warnings=tuple(dict.fromkeys(each.text for each in everything if isinstance(each, Caution))),
        checks={name: _check_result(own) for name, own in results.items()},
        looked_at=_looked_at(first),
    )
    if problems:
        problems = _with_the_cause_first(problems)
        mismatch = _with_problems(verdict, problems)
        bugs = bugs_behind_mismatch(mismatch, features, problems[0][1])
        return replace(mismatch, notes=(*mismatch.notes, *bugs))
    missing = [(name, each) for name, own in results.items() for each in own if isinstance(each, Inconclusive)]
    for _, each in missing:
        # The reference is a script of the user's too.
        if each.failure and each.failure.had_started and each.failure.run == "against":
            return replace(_with_failure(verdict, each.failure), stage="reference")
    if reason := _too_little(runner, everything):
        return replace(verdict, verdict="incomplete", message=reason)
    if missing:
        name, each = missing[0]
        detail = each.failure.detail if each.failure else ""
        return replace(verdict, verdict="incomplete", message=f"{name} was not checked: {each.why}", detail=detail)
    for name, check in verdict.checks.items():
        if name in runner.options.require and check.result is not Answer.PASS:
            message = f"{name} is required, but does not apply: {check.reason}"
            return replace(verdict, verdict="incomplete", message=message)
    return verdict


def _with_the_cause_first(problems: list[tuple[CheckName, Problem]]) -> list[tuple[CheckName, Problem]]:
    """An earlier check's problem may cause the others. But NaN that goes away with compile off is the compiler's."""
    name, first = problems[0]
    if name is not CheckName.FINITE:
        return problems
    return sorted(problems, key=lambda pair: not (pair[0] is CheckName.COMPILE and pair[1].step == first.step))


def failure_verdict(options: AuditOptions, failure: ScriptFailed) -> AuditVerdict:
    """The verdict on a first run that raised, died or hung."""
    checks = dict.fromkeys(CheckName, CheckResult(Answer.NOT_CHECKED, str(say(Obstacle.SCRIPT_FAILED)), None))
    verdict = AuditVerdict("pass", recipe=_recipe(options), torch=failure.torch, checks=checks)
    verdict = _with_failure(verdict, failure)
    return replace(verdict, notes=tuple(bugs_behind_error(verdict)))


def _recipe(options: AuditOptions) -> dict[str, str | None]:
    commands = {"command": options.command, "against": options.against, "resume_with": options.resume_with}
    return {name: shlex.join(command) if command else None for name, command in commands.items()}


def _with_failure(verdict: AuditVerdict, failure: ScriptFailed) -> AuditVerdict:
    frames = re.findall(r'File ".*/torch/([^"]+)", line \d+, in (\S+)', failure.detail)
    return replace(
        verdict,
        verdict=failure.kind,
        stage="parallel",
        where=f'the run "{failure.run}"',
        message=failure.message,
        detail=failure.detail,
        ranks=failure.ranks,
        first_rank=next(iter(failure.ranks), None),
        frames=tuple(dict.fromkeys(f"{file}:{function}" for file, function in frames)),
    )


def _with_problems(verdict: AuditVerdict, problems: Sequence[tuple[CheckName, Problem]]) -> AuditVerdict:
    name, leading = problems[0]
    place = next((problem.place for _, problem in problems if problem.place), None)
    return replace(
        verdict,
        verdict="mismatch",
        stage="compiled" if name is CheckName.COMPILE else "parallel",
        where=f"step {leading.step}" if leading.step else "",
        step=leading.step,
        ranks=leading.blamed_ranks,
        message="\n".join(map(str, (leading.what, *leading.hints))),
        findings=tuple(dict.fromkeys(finding for _, problem in problems for finding in problem.findings)),
        patterns=tuple(pattern for _, problem in problems for pattern in problem.patterns),
        place=place.module if place else None,
        user_line=place.source if place else None,
    )


def _check_result(results: Sequence[Result]) -> CheckResult:
    if problems := [each for each in results if isinstance(each, Problem)]:
        first, *others = problems
        details = (*_details(first), *(str(each.what) for each in others))
        hints = tuple(hint.cause.name.lower() for hint in first.hints)
        at = f" (step {first.step})" if first.step and first.step > 1 else ""
        return CheckResult(Answer.MISMATCH, f"{first.what}{at}", True, first.cause.name.lower(), hints, details)
    if obstacles := [each.why for each in results if isinstance(each, Inconclusive)]:
        return CheckResult(Answer.NOT_CHECKED, str(obstacles[0]))
    if passed := [each.reason for each in results if isinstance(each, Passed)]:
        return CheckResult(Answer.PASS, "; ".join(dict.fromkeys(passed)))
    lack = next(each.why for each in results if isinstance(each, NotApplicable))
    return CheckResult(Answer.NOT_CHECKED, str(lack), None if lack.cause is Lack.SKIPPED else False)


def _details(problem: Problem) -> Iterator[str]:
    yield from (pattern.text for pattern in problem.patterns)
    yield from map(str, problem.hints)
    yield from map(str, problem.findings[:_SHOWN_FINDINGS])
    if len(problem.findings) > _SHOWN_FINDINGS:
        yield f"and {len(problem.findings) - _SHOWN_FINDINGS} more"


def _too_little(runner: Runner, results: Sequence[Result]) -> str | None:
    first = runner.first
    taken = sum(not first.overflowed(step) for step in first.steps)
    if first.ended_by_itself and taken < min(runner.options.steps or MIN_STEPS, MIN_STEPS):
        return f"the script ended after {count(taken, 'step')}, too few for a pass; if so meant, give --steps {taken}"
    return None if any(isinstance(each, Passed) for each in results) else "no check was made"


def _looked_at(trace: Trace) -> str:
    wrappers = " and ".join(sorted(trace.features.wrappers)) or "no wrapper"
    starts = rows.epoch_starts(trace)
    steps = count(trace.last_step, "step")
    if is_cut(trace):
        steps += f" in {count(len(starts) + 1, 'shortened epoch')}"
    elif starts:
        steps += f" in {len(starts) + 1} epochs"
    if trace.ended_by_itself:
        steps += ", to the script's end"
    if not starts and not trace.ended_by_itself:
        steps += "; no epoch's end was seen"
    return f"{wrappers} on {count(len({*trace.ranks, *trace.idle_ranks}), 'rank')}, {steps}"


def _notes(first: Trace, results: Results) -> Iterator[str]:
    features = first.features
    if features.tf32_switched_off:
        yield "TF32 was switched off in all runs, since its noise would hide small faults"
    if "inductor" in features.compile_backends:
        yield "Inductor's fallback_random was set, so that compiled dropout draws eager's numbers"
    comparing = (CheckName.COMPILE, CheckName.RECOMPUTE, CheckName.REFERENCE)
    has_compared = any(isinstance(each, Passed) for name in comparing for each in results[name])
    if has_compared and (features.low_precision or features.low_precision_reduction):
        yield "the script computes in half precision, so the rule's wider limits apply"
