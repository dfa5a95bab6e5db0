"""Test one operator on long-lived ranks, and reproduce what they find on fresh ones. This runs in the controller."""

import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from rankwise.internals import opinfo
from rankwise.operators.messages import Position, RankRaised, Reduced, StageStarted, TrialStarted
from rankwise.operators.options import Options, is_case
from rankwise.operators.outcome import Outcome
from rankwise.operators.report import OperatorFault, Report
from rankwise.operators.tasks import ListNames, Reproduce, RunTrials
from rankwise.operators.trials import Trial
from rankwise.ranks.job_result import JobResult
from rankwise.ranks.pool import MAX_TIMEOUT, Pool
from rankwise.ranks.rank_context import Task
from rankwise.records.errors import InternalError, UsageError
from rankwise.runner.imports import imported_files
from rankwise.runner.runner import second_timeout
from rankwise.runner.source import CaseSource

Message = TypeVar("Message")
# Of the trials that fail alike, so many of the smallest are tried again on fresh ranks.
_TRIALS_TO_REPRODUCE = 2


@dataclass(frozen=True)
class _TrialResult:
    trial: Trial
    outcome: Outcome
    # The trials that the same ranks had run before it.
    earlier: tuple[Trial, ...] = field(repr=False)


class OperatorTester:
    """Runs the jobs that one operator's report takes."""

    def __init__(self, pool: Pool, options: Options) -> None:
        self.pool = pool
        self.options = options
        self._last_job: JobResult | None = None
        self._imports: dict[str, str] = {}

    def names(self, asked: list[str]) -> list[str]:
        """The operators to test: those asked for, if they exist, or else all of OpInfo's."""
        only_cases = bool(asked) and all(map(is_case, asked))
        job_result = self._run(ListNames(asked, self.options.backend), uses_opinfo=not only_cases, ranks=1)
        _raise_internal_error(job_result)
        return _messages(job_result, list)[0]

    def report(self, name: str) -> Report:
        started = time.monotonic()
        case_digest = CaseSource(name).digest() if is_case(name) else None
        self._imports = {}
        results = self._run_trials(name)
        faults: dict[str, OperatorFault] = {}
        not_reproduced = []
        for group in self._grouped_failures(results):
            if fault := self._fault_of(name, group):
                same = faults.get(fault.signature, replace(fault, trials=0))
                faults[fault.signature] = replace(same, trials=same.trials + len(group))
            else:
                not_reproduced.append(f"{group[0].outcome.symptom} in {group[0].trial}")
        assert self._last_job
        outcomes = [result.outcome for result in results]
        passes = [outcome for outcome in outcomes if outcome.kind == "pass"]
        return Report(
            name,
            self.options,
            counts=Counter(outcome.kind for outcome in outcomes),
            faults=tuple(faults.values()),
            unconfirmed=tuple(not_reproduced),
            unjudged=Counter(what for outcome in passes for what in outcome.unjudged),
            ran_backward=any(outcome.ran_backward for outcome in passes),
            declined=next((outcome.message for outcome in outcomes if outcome.kind == "unsupported"), ""),
            seconds=time.monotonic() - started,
            logs=self._last_job.logs,
            case_digest=case_digest,
            imports=self._imports,
        )

    def _grouped_failures(self, results: list[_TrialResult]) -> list[list[_TrialResult]]:
        """One error has one cause. Wrong values under different kinds of placement may have several."""
        groups: dict[object, list[_TrialResult]] = {}
        for result in results:
            outcome = result.outcome
            if outcome.is_fault:
                traits = result.trial.traits(self.options.mesh) if outcome.kind == "mismatch" else ()
                groups.setdefault((outcome.stage, outcome.symptom, traits), []).append(result)
        return list(groups.values())

    def _run_trials(self, name: str) -> list[_TrialResult]:
        """Run all trials, on new ranks whenever the old ones are lost.

        After the first timeout, new ranks make the same calls with more time. Only a second timeout is a hang.
        """
        results: list[_TrialResult] = []
        start = Position()
        is_slow = has_hung = False
        while True:
            options = self._with_more_time if is_slow and not has_hung else self.options
            job_result = self._run(RunTrials(name, options, start), uses_opinfo=not is_case(name))
            started = _messages(job_result, TrialStarted)
            if not started:
                break
            if not is_slow and _ran_out_of_time(job_result):
                is_slow = True
                continue
            trials = [message.trial for message in started if message.trial]
            outcomes = _messages(job_result, Outcome)
            if len(outcomes) < len(trials):
                outcomes.append(outcome_of_lost_ranks(job_result))
                has_hung |= outcomes[-1].kind == "hang"
            for number, (trial, outcome) in enumerate(zip(trials, outcomes, strict=True)):
                results.append(_TrialResult(trial, outcome, tuple(trials[:number])))
            last = started[-1]
            if last.trial and outcomes[-1].needs_new_ranks:
                start = replace(last.position, trial=last.position.trial + 1)
            elif not last.trial and job_result.failures and job_result.failures[0].kind != "raised":
                start = replace(last.position, variant=last.position.variant + 1)  # The plain operator crashed.
            else:
                break
        _raise_internal_error(job_result)
        return results

    @property
    def _with_more_time(self) -> Options:
        return replace(self.options, timeout=second_timeout(self.options.timeout))

    def _fault_of(self, name: str, group: list[_TrialResult]) -> OperatorFault | None:
        """The fault behind a group of failures. None for a crash that does not recur: it may have come from outside."""
        kind = group[0].outcome.kind
        if kind == "hang":
            candidates = group[:1]  # The first hang came twice, and the others in its group may only be slow.
        else:
            candidates = sorted(group, key=lambda result: result.trial.samples[0].elements)[:_TRIALS_TO_REPRODUCE]
        for candidate in candidates:
            if fault := self._reproduce(name, candidate):
                return fault
        if kind == "crash":
            return None
        return OperatorFault(name, self.options, candidates[0].trial, candidates[0].outcome, is_repeatable=False)

    def _reproduce(self, name: str, seen: _TrialResult) -> OperatorFault | None:
        """Run a failed trial on fresh ranks: alone, or else after as few of the earlier trials as it takes."""
        earlier: tuple[Trial, ...] = ()
        found = self._run_again(name, seen, earlier)
        if not found and seen.earlier:
            earlier = seen.earlier
            found = self._run_again(name, seen, earlier)
        if not found:
            return None
        while len(earlier) > 1:
            middle = len(earlier) // 2
            halves = earlier[middle:], earlier[:middle]
            enough = next((half for half in halves if self._run_again(name, seen, half)), None)
            if enough is None:
                break
            earlier = enough
        return OperatorFault(
            name, self.options, found.trial, found.outcome, earlier, found.culprit, found.needs_dynamic
        )

    def _run_again(self, name: str, seen: _TrialResult, earlier: tuple[Trial, ...]) -> Reduced | None:
        options = self.options if seen.outcome.kind == "hang" else self._with_more_time
        task = Reproduce(name, options, (*earlier, seen.trial), seen.outcome)
        job_result = self._run(task, uses_opinfo=not is_case(name))
        if not _messages(job_result, TrialStarted):
            return None
        outcomes = _messages(job_result, Outcome)
        outcome = outcomes[0] if outcomes else outcome_of_lost_ranks(job_result)
        # Any failure will do: Gloo may abort, hang or give garbage when shards of unequal sizes meet.
        if not outcome.is_fault:
            return None
        reductions = _messages(job_result, Reduced)
        return reductions[-1] if reductions else Reduced(seen.trial, outcome)

    def _run(self, task: Task, uses_opinfo: bool, ranks: int = 0) -> JobResult:
        size = ranks or self.options.mesh.world_size
        warm = ["compile", "dtensor", "rankwise.operators.tasks"]
        # OpInfo asks for the GPU's capabilities, after which a fork cannot use CUDA.
        if uses_opinfo and not self.pool.machine.gpus:
            warm.append(opinfo.MODULE)
        if self.options.backend == "inductor":
            warm.append("inductor")
        with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
            job_result = self.pool.run(task, size, Path(folder), MAX_TIMEOUT, warm, disposable=True)
        self._last_job = job_result
        self._imports = imported_files(message for log in job_result.logs for message in log.messages) | self._imports
        if refusals := _messages(job_result, UsageError):
            raise refusals[0]
        return job_result


def outcome_of_lost_ranks(job_result: JobResult) -> Outcome:
    """The outcome of the trial in which the ranks crashed or timed out."""
    cause = job_result.failures[0]
    if cause.kind == "raised" and not cause.consequence:
        raise InternalError.of(cause.summary, cause.detail)
    if cause.kind != "crash" and (alone := _raised_alone(job_result)):
        return replace(next(iter(alone.values())), kind="error", ranks=tuple(alone), needs_new_ranks=True)
    stages = _messages(job_result, StageStarted)
    return Outcome(
        "crash" if cause.kind == "crash" else "hang",
        stages[-1].stage if stages else "parallel",
        message=cause.headline,
        detail=cause.detail,
        ranks=job_result.ranks_involved(cause),
        needs_new_ranks=True,
    )


def _messages(job_result: JobResult, kind: type[Message]) -> list[Message]:
    """Rank 0's messages of one type."""
    return [message for message in job_result.logs[0].messages if isinstance(message, kind)]


def _raise_internal_error(job_result: JobResult) -> None:
    """A failure outside any trial is rankwise's own."""
    if failures := job_result.failures:
        raise InternalError.of(failures[0].summary, failures[0].detail)


def _ran_out_of_time(job_result: JobResult) -> bool:
    """Whether the trial's own time ran out, and not just a rank's short wait for its peers after an error."""
    if not job_result.failures or job_result.failures[0].kind != "hang":
        return False
    return not any(outcome.is_fault for outcome in _raised_alone(job_result).values())


def _raised_alone(job_result: JobResult) -> dict[int, Outcome]:
    """The error of each rank that has raised, and was still waiting for its peers to answer."""
    last_messages = {log.rank: log.messages[-1] for log in job_result.logs if log.messages}
    return {rank: message.outcome for rank, message in last_messages.items() if isinstance(message, RankRaised)}
