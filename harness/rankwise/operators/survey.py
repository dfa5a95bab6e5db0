"""Runs in the controller: try one operator on long-lived ranks, and confirm what they find on fresh ones."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from rankwise.internals import opinfo
from rankwise.operators.bench import Entered, Raised
from rankwise.operators.options import Options, is_case
from rankwise.operators.outcome import Outcome
from rankwise.operators.report import Fault, Report
from rankwise.operators.tasks import Began, Confirm, ListNames, Position, Reduced, Search
from rankwise.operators.trials import Trial
from rankwise.ranks.job_result import JobResult
from rankwise.ranks.pool import MAX_TIMEOUT, Pool
from rankwise.ranks.rank_context import Task
from rankwise.records.errors import InternalError, UsageError
from rankwise.runner.imports import imported_files
from rankwise.runner.runner import second_timeout
from rankwise.runner.source import CaseSource

Note = TypeVar("Note")


@dataclass(frozen=True)
class _Tried:
    trial: Trial
    outcome: Outcome
    # The trials that the same ranks had run before it.
    earlier: tuple[Trial, ...] = field(repr=False)


class Survey:
    def __init__(self, pool: Pool, options: Options) -> None:
        self.pool, self.options = pool, options
        self._last: JobResult | None = None
        self._imports: dict[str, str] = {}

    def names(self, asked: list[str]) -> list[str]:
        job_result = self._run(ListNames(asked, self.options.backend), 1, not asked or not all(map(is_case, asked)))
        _raise_own_failure(job_result)
        return _notes(job_result, list)[0]

    def report(self, name: str) -> Report:
        started = time.monotonic()
        digest = CaseSource(name).digest() if is_case(name) else None
        self._imports = {}
        tried = self._search(name)
        mesh = [size for _, size in self.options.mesh.axes]
        groups: dict[object, list[_Tried]] = {}
        for each in (each for each in tried if each.outcome.is_fault):
            # One error has one cause. Wrong values under other kinds of placement may have several.
            traits = each.trial.traits(mesh) if each.outcome.kind == "mismatch" else ()
            groups.setdefault((each.outcome.stage, each.outcome.symptom, traits), []).append(each)
        faults: dict[str, Fault] = {}
        unconfirmed = []
        for group in groups.values():
            if fault := self._fault_of(name, group):
                same = faults.get(fault.signature, replace(fault, trials=0))
                faults[fault.signature] = replace(same, trials=same.trials + len(group))
            else:
                unconfirmed.append(f"{group[0].outcome.symptom} in {group[0].trial}")
        assert self._last
        passes = [each.outcome for each in tried if each.outcome.kind == "pass"]
        return Report(
            name,
            self.options,
            Counter(each.outcome.kind for each in tried),
            tuple(faults.values()),
            tuple(unconfirmed),
            Counter(what for outcome in passes for what in outcome.unjudged),
            any(outcome.ran_backward for outcome in passes),
            next((each.outcome.message for each in tried if each.outcome.kind == "unsupported"), ""),
            time.monotonic() - started,
            self._last.logs,
            digest,
            self._imports,
        )

    def _search(self, name: str) -> list[_Tried]:
        """After a timeout, new ranks make the same calls with more time. Only a second timeout is a hang."""
        tried: list[_Tried] = []
        start = Position()
        is_slow = has_hung = False
        while True:
            options = self._patient if is_slow and not has_hung else self.options
            job_result = self._run(Search(name, options, start), uses_table=not is_case(name))
            if not (began := _notes(job_result, Began)):
                _raise_own_failure(job_result)
                return tried
            if not is_slow and _ran_out_of_time(job_result):
                is_slow = True
                continue
            trials = [each.trial for each in began if each.trial]
            outcomes, last = _notes(job_result, Outcome), began[-1]
            is_cut_short = len(outcomes) < len(trials)
            if is_cut_short:
                outcomes.append(outcome_of_loss(job_result))
                has_hung |= outcomes[-1].kind == "hang"
            tried += [_Tried(t, o, tuple(trials[:n])) for n, (t, o) in enumerate(zip(trials, outcomes, strict=True))]
            if is_cut_short or (last.trial and outcomes[-1].parted):
                start = replace(last.position, trial=last.position.trial + 1)
            elif job_result.failures and not last.trial and job_result.failures[0].kind != "raised":
                start = replace(last.position, round=last.position.round + 1)  # The plain operator crashed.
            else:
                _raise_own_failure(job_result)
                return tried

    @property
    def _patient(self) -> Options:
        return replace(self.options, timeout=second_timeout(self.options.timeout))

    def _fault_of(self, name: str, group: list[_Tried]) -> Fault | None:
        """None for a crash that does not come again, since that may have come from outside."""
        kind = group[0].outcome.kind
        # The first hang came twice, and the others in its group may only be slow.
        tries = group[:1] if kind == "hang" else sorted(group, key=lambda each: each.trial.samples[0].elements)[:2]
        fault = next(filter(None, (self._confirm(name, each) for each in tries)), None)
        if fault or kind == "crash":
            return fault
        return Fault(name, self.options, tries[0].trial, tries[0].outcome, is_repeatable=False)

    def _confirm(self, name: str, seen: _Tried) -> Fault | None:
        options = self.options if seen.outcome.kind == "hang" else self._patient

        def again(*earlier: Trial) -> Reduced | None:
            task = Confirm(name, options, (*earlier, seen.trial), seen.outcome)
            job_result = self._run(task, uses_table=not is_case(name))
            if not _notes(job_result, Began):
                return None
            outcome = next(iter(_notes(job_result, Outcome)), None) or outcome_of_loss(job_result)
            found = [Reduced(seen.trial, outcome), *_notes(job_result, Reduced)][-1]
            # Gloo may abort, hang or give garbage when shards of unequal sizes meet.
            return found if outcome.is_fault else None

        earlier: Sequence[Trial] = ()
        if not (found := again()):
            earlier = seen.earlier
            if not earlier or not (found := again(*earlier)):
                return None
            # It takes an earlier call. Halve those for as long as it still shows.
            while len(earlier) > 1:
                halves = earlier[len(earlier) // 2 :], earlier[: len(earlier) // 2]
                if not (half := next((half for half in halves if again(*half)), None)):
                    break
                earlier = half
        return Fault(name, self.options, found.trial, found.outcome, tuple(earlier), found.culprit, found.needs_dynamic)

    def _run(self, task: Task, ranks: int = 0, uses_table: bool = True) -> JobResult:
        size = ranks or self.options.mesh.world_size
        warm = ["compile", "dtensor", "rankwise.operators.tasks"]
        # The table asks for the GPU's capabilities, after which a fork cannot use CUDA.
        if uses_table and not self.pool.machine.gpus:
            warm.append(opinfo.MODULE)
        if self.options.backend == "inductor":
            warm.append("inductor")
        with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
            self._last = self.pool.run(task, size, Path(folder), MAX_TIMEOUT, warm, disposable=True)
        self._imports = imported_files(note for log in self._last.logs for note in log.messages) | self._imports
        for refusal in _notes(self._last, UsageError):
            raise refusal
        return self._last


def _notes(job_result: JobResult, kind: type[Note]) -> list[Note]:
    return [note for note in job_result.logs[0].messages if isinstance(note, kind)]


def _raise_own_failure(job_result: JobResult) -> None:
    for fault in job_result.failures:
        if "No module named 'expecttest'" in fault.summary:
            raise UsageError("torch's OpInfo table needs the package expecttest")
        raise InternalError.of(fault.summary, fault.detail)


def _ran_out_of_time(job_result: JobResult) -> bool:
    """Not so if a rank's short wait for its peers ended, after an error of its own."""
    if not job_result.failures or job_result.failures[0].kind != "hang":
        return False
    return not any(outcome.is_fault for outcome in _raised_alone(job_result).values())


def _raised_alone(job_result: JobResult) -> dict[int, Outcome]:
    """By rank. One that has raised alone waits for the others in rankwise's own exchange."""
    waiting = [log for log in job_result.logs if log.messages and isinstance(log.messages[-1], Raised)]
    return {log.rank: log.messages[-1].outcome for log in waiting if any("in gather" in frame for frame in log.frames)}


def outcome_of_loss(job_result: JobResult) -> Outcome:
    """Of the trial in which the ranks ended."""
    cause = job_result.failures[0]
    if cause.kind == "raised" and not cause.consequence:
        raise InternalError.of(cause.summary, cause.detail)
    stage: Any = [Entered("parallel"), *_notes(job_result, Entered)][-1].stage
    if cause.kind == "crash":
        return Outcome(
            "crash", stage, "", f"rank {cause.rank} {cause.summary}", cause.detail, (cause.rank,), parted=True
        )
    if alone := _raised_alone(job_result):
        return replace(next(iter(alone.values())), kind="error", ranks=tuple(alone), parted=True)
    return Outcome(
        "hang", stage, "", cause.summary, cause.detail, tuple(log.rank for log in job_result.logs), parted=True
    )
