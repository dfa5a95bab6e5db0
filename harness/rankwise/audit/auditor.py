"""The runs of an audit, in order, and its verdict."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankwise.audit.alone import Fault, SelfCheck
from rankwise.audit.between import Pair
from rankwise.audit.launch.launcher import Launcher
from rankwise.audit.launch.watch import ScriptFailed, output_of
from rankwise.audit.recording import Recording
from rankwise.audit.settings import Settings, messages
from rankwise.capture.ignore import Ignored
from rankwise.judge.compare import Comparison, findings_in
from rankwise.judge.confirm import confirm
from rankwise.judge.patterns import patterns_in
from rankwise.judge.rule import FULL, HALF, Level
from rankwise.judge.shard import Key
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind
from rankwise.records.verdict import Kind, Proof, Stage, Verdict

_SHOWN_FILES = 8


@dataclass(frozen=True)
class Run:
    """One way to run a command."""

    name: str
    command: Sequence[str]
    compiles: bool = True
    checkpoints: bool = True
    draws: bool = True
    is_reference: bool = False
    nudged: bool = False
    round: int = 0


class _AuditVerdict(Verdict):
    @property
    def outputs_agree(self) -> bool:
        return False

    def pass_lines(self) -> list[str]:
        proof = self.proof
        return [f"{proof.tensors} tensors compared in {proof.calls} step{'' if proof.calls == 1 else 's'}"]


class Auditor:
    def __init__(
        self,
        command: Sequence[str],
        against: Sequence[str] | None,
        steps: int,
        ignore: Sequence[str],
        timeout: float,
        launcher: Launcher,
        progress: Callable[[str], None],
    ) -> None:
        self.command, self.against, self.steps, self.timeout = command, against, steps, timeout
        self.launcher, self.progress, self.ignored = launcher, progress, Ignored(ignore)
        self.runs: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.noisy: dict[str, None] = {}
        self.tensors = 0
        self.stage: Stage = "parallel"
        self.first: Recording | None = None
        self.precision = FULL
        self._left_out: tuple[str, ...] = ()
        self._noise: tuple[Recording, Recording] | None = None

    def audit(self) -> Verdict:
        try:
            fault = self._find_fault()
        except ScriptFailed as failure:
            where = f'the run "{self.runs[-1]["name"]}"'
            details = {"message": failure.message, "detail": failure.detail, "ranks": failure.ranks}
            return self._verdict(failure.kind, where, first_rank=next(iter(failure.ranks), None), **details)
        if fault is None:
            return replace(self._verdict("pass", ""), stage=None)
        ranks = tuple(sorted({rank for finding in fault.findings for rank in finding.ranks}))
        found = {"message": fault.message, "findings": fault.findings, "patterns": fault.patterns}
        return self._verdict("mismatch", f"step {fault.step}", step=fault.step, ranks=ranks, **found)

    def _find_fault(self) -> Fault | None:
        run = Run("as given", self.command)
        self.first = recording = self._record(run)
        self.steps = min(self.steps, recording.last_step)
        self.precision = replace(HALF, mixed=True) if recording.anywhere("low_precision") else FULL
        own_fault = self._by_itself(recording)
        if own_fault and (not self.against or not recording.whole(1, "weight") or recording.strays):
            return own_fault
        try:
            fault = self._reruns(run, recording)
        except (UsageError, ScriptFailed):
            if own_fault is None:  # A fault that was found outranks a comparison that cannot be made.
                raise
            fault = None
        if own_fault:
            self.stage = "parallel"
            more = tuple(f for f in fault.findings if f not in own_fault.findings) if fault else ()
            return replace(own_fault, findings=own_fault.findings + more)
        return fault

    def _by_itself(self, recording: Recording) -> Fault | None:
        keys = [key for kind in ("buffer", "grad") for key in recording.whole(1, kind)]
        keys += [Key(TensorKind.WEIGHT, name) for rank in recording.ranks for name in recording.at(1, rank).unheld]
        self._left_out = self.ignored.among(keys)
        check = SelfCheck(recording, self.precision, self.ignored.covers)
        fault = next(check.faults(), None)
        self.tensors += check.tensors
        if check.each_ranks_own:
            count = f"{len(check.each_ranks_own)} tensors, such as {min(check.each_ranks_own)},"
            self.notes.append(
                f"{count} differ between ranks in weights and gradients, and were taken for each rank's own"
            )
        if fault is None and recording.strays:
            raise UsageError(
                f"{recording.strays} of an optimizer's parameters are in no module, and cannot be recorded"
            )
        if fault is None and all(value is None for value in recording.whole(1, "grad").values()):
            raise UsageError("no parameter had a gradient at the optimizer's step, so there is nothing to judge")
        return fault

    def _reruns(self, run: Run, recording: Recording) -> Fault | None:
        """Each run switches one more thing off, and what changes is blamed on that."""
        if recording.anywhere("graphs"):
            self.stage, off = "compiled", replace(run, name="compile off", compiles=False)
            eager = self._record(off)
            if eager.anywhere("graphs") or not eager.anywhere("compiled_calls_bypassed"):
                raise UsageError("compile could not be switched off; does the script set a stance of its own?")
            if fault := self._compare((run, recording), (off, eager)):
                return fault
            run, recording = off, eager
        self.stage = "parallel"
        if recording.anywhere("checkpoint_calls"):
            off = replace(run, name="checkpointing off", checkpoints=False)
            plain = self._record(off)
            if not plain.anywhere("checkpoint_calls"):
                raise UsageError("checkpointing could not be switched off: no call of it was bypassed")
            if fault := self._compare((run, recording), (off, plain)):
                return replace(fault, message=f"checkpointing changes the result\n{fault.message}".strip())
            run, recording = off, plain
        if not self.against:
            return None
        if recording.anywhere("drew"):
            run = replace(run, name="randomness off", draws=False)
            recording, self._noise = self._record(run), None
        other = Run("against", self.against, compiles=False, checkpoints=False, draws=run.draws, is_reference=True)
        self.stage = "reference"
        reference = self._record(other)
        self.stage = "parallel"
        if reference.anywhere("low_precision"):
            self.precision = replace(HALF, mixed=self.precision is not FULL)
        return self._compare((run, recording), (other, reference))

    def _record(self, run: Run) -> Recording:
        folder = self.launcher.records / f"run{len(self.runs) + 1}"
        settings = Settings(
            str(folder),
            self.steps,
            os.getpid(),
            follows=str(self.first.folder) if self.first else None,
            same_ranks=not run.is_reference,
            compiles=run.compiles,
            checkpoints=run.checkpoints,
            draws=run.draws,
            nudged=run.nudged,
            round=run.round,
            low_precision=self.precision is not FULL,
        )
        title, started = f"run {len(self.runs) + 1}, {run.name}", time.monotonic()
        self.runs.append({"name": run.name, "command": shlex.join(run.command)})
        self.progress(f"{title}: starting")
        self.launcher.run(
            run.command, settings, self.timeout, lambda step: self.progress(f"{title}: step {step} of {self.steps}")
        )
        recording = Recording(folder)
        if not recording.last_step:
            why = "ended before its first optimizer step" if recording.ranks else "made no torch optimizer"
            if not messages(folder, "process"):
                why = "ended before a Python with the recorder had imported torch"
            raise UsageError(
                f"{shlex.join(run.command)} {why}, so there is nothing to judge\n{output_of(folder)}".strip()
            )
        self.runs[-1] |= {"ranks": len(recording.ranks), "steps": recording.last_step}
        self.runs[-1]["seconds"] = round(time.monotonic() - started, 2)
        return recording

    def _pair(self, subject: Recording, reference: Recording, run: Run) -> Pair:
        assert self.first
        return Pair(self.first, subject, reference, not run.is_reference, self.precision, self.ignored.covers)

    def _compare(self, subject: tuple[Run, Recording], reference: tuple[Run, Recording]) -> Fault | None:
        pair, steps = self._pair(subject[1], reference[1], reference[0]), range(1, self.steps + 1)
        pair.refuse_what_cannot_be_compared()
        by_step = {step: pair.gradients_and_buffers(step, self._noise) for step in steps}
        # What agrees to within the floor needs no measure of the noise.
        if not self._noise and any(map(findings_in, by_step.values())):
            run, recording = reference
            self._noise = recording, self._record(replace(run, name="weights nudged", nudged=True))
            by_step = {step: pair.gradients_and_buffers(step, self._noise) for step in steps}
        rounds: dict[int, Pair] = {0: pair}

        def replay(number: int) -> Pair:
            if number not in rounds:
                again = [replace(run, name=f"{run.name}, confirming", round=number) for run, _ in (subject, reference)]
                rounds[number] = self._pair(self._record(again[0]), self._record(again[1]), again[1])
            return rounds[number]

        for step in steps:
            comparison = _with_steady_suspects_convicted(by_step, step)
            comparison = confirm(comparison, lambda n, s=step: replay(n).gradients_and_buffers(s, self._noise))  # type: ignore[misc]
            if fault := self._fault(comparison, step, "", subject[1]):
                return fault
            if fault := self._fault(pair.updates(step), step, pair.other_rate(step), subject[1]):
                return fault
        return None

    def _fault(self, comparison: Comparison, step: int, message: str, subject: Recording) -> Fault | None:
        self.tensors += sum(judged.measure.is_tensor for judged in comparison.values())
        self.noisy |= {str(key): None for key, j in comparison.items() if j.measure.noisy and key.kind != "update"}
        if not (findings := findings_in(comparison)):
            return None
        if lost := [finding.name for finding in findings if finding.kind == "grad" and finding.factor == 0]:
            message = f"{len(lost)} parameters, such as {lost[0]}, get no gradient"
        patterns = patterns_in(comparison, {"training": len(subject.ranks)}, 0)
        return Fault(step, message, tuple(findings), tuple(patterns))

    def _verdict(self, kind: Kind, where: str, **details: Any) -> Verdict:
        first = self.first
        facts = next(iter(first.in_effect.values())) if first else {}
        backends = {name for own in first.in_effect.values() for name in own["backends"]} if first else set()
        return _AuditVerdict(
            kind,
            self.stage,
            where,
            too_noisy=tuple(self.noisy),
            notes=(*self._in_effect(), *self.notes, *(self._not_checked() if kind == "pass" else ()), *self._files()),
            proof=Proof(
                self.steps, self.tensors, first.anywhere("graphs") if first else 0, backends=(*sorted(backends),)
            ),
            recipe={"command": shlex.join(self.command), "against": self.against and shlex.join(self.against)},
            torch=facts.get("torch", ""),
            ranks_backend=facts.get("group_backend", ""),
            ignored=self._left_out,
            **details,
        )

    def _in_effect(self) -> list[str]:
        if not (first := self.first):
            return []
        wrappers = sorted({name for facts in first.in_effect.values() for name in facts["wrappers"]})
        ranks = "1 rank" if len(first.ranks) == 1 else f"{len(first.ranks)} ranks"
        counts = f"graphs executed: {first.anywhere('graphs')}; checkpoint calls: {first.anywhere('checkpoint_calls')}"
        lines = [
            f"in effect: {' and '.join(wrappers) or 'no wrapper'} on {ranks}; {counts}",
            f"runs: {'; '.join(dict.fromkeys(run['name'] for run in self.runs))}",
        ]
        if "inductor" in first.anywhere("backends"):
            lines.append("Inductor's fallback_random was set, so that compiled dropout draws eager's numbers")
        return lines

    def _files(self) -> list[str]:
        files = sorted(self.launcher.files)
        more = f", and {len(files) - _SHOWN_FILES} more" if len(files) > _SHOWN_FILES else ""
        put_back = [f"put back: {', '.join(files[:_SHOWN_FILES])}{more}"] if files else []
        return [*put_back, *self.launcher.conflicts]

    def _not_checked(self) -> list[str]:
        assert self.first
        if self.against:
            saw_rows = any(self.first.at(1, rank).rows for rank in self.first.ranks) or self.first.anywhere("graphs")
            return [] if saw_rows else ["not checked: that both commands drew the same data"]
        return ["not checked: the loss's scaling, clipping and the schedule; that takes --against"]


def _with_steady_suspects_convicted(by_step: dict[int, Comparison], step: int) -> Comparison:
    """Each step has other numbers. So a suspect that is scaled, or far off, in every step needs no confirmation."""

    def is_steady(key: Key) -> bool:
        measures = [comparison[key].measure for comparison in by_step.values() if key in comparison]
        return len(measures) > 1 and all(
            m.level > Level.AGREES and (m.factor or m.ratio > 1000 or (m.error or 1) > 0.1) for m in measures
        )

    return {
        key: replace(judged, measure=replace(judged.measure, level=Level.WRONG)) if is_steady(key) else judged
        for key, judged in by_step[step].items()
    }
