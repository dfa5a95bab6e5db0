"""Runs in the controller: run the programs of a seed, reduce those that fail, and group them by cause."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise.operators.options import PROGRAMS, Options
from rankwise.operators.outcome import Outcome
from rankwise.operators.programs.fault import ProgramFault
from rankwise.operators.programs.generate import generate
from rankwise.operators.programs.program import Program
from rankwise.operators.programs.reduction import Reduction, Search, SingleRun
from rankwise.operators.programs.runner import RunSearches
from rankwise.operators.report import Report
from rankwise.operators.tester import outcome_of_lost_ranks
from rankwise.ranks.job_result import JobResult
from rankwise.ranks.pool import MAX_TIMEOUT, Pool
from rankwise.records.errors import InternalError, UsageError
from rankwise.runner.runner import second_timeout

# Dynamo's reset leaves some memory behind, so ranks are replaced after this many searches.
_SEARCHES_PER_JOB = 100


class Campaign:
    def __init__(self, pool: Pool, options: Options, progress: Callable[[str], None] = lambda text: None) -> None:
        self.pool = pool
        self.options = options
        self.progress = progress
        self._last: JobResult | None = None

    def names(self, asked: list[str]) -> list[str]:
        """As `OperatorTester` has it, but there is only one."""
        return [PROGRAMS]

    def programs(self) -> list[Program]:
        """Those that the options ask for."""
        mesh = tuple(size for _, size in self.options.mesh.axes)
        return [generate(self.options.seed, number, mesh) for number in range(self.options.programs)]

    def report(self, name: str) -> Report:
        return self.report_on(self.programs())

    def report_on(self, programs: Sequence[Program]) -> Report:
        started = time.monotonic()
        outcomes = self.outcomes_of(programs)
        failures = [pair for pair in zip(programs, outcomes, strict=True) if pair[1].is_fault]
        faults, unconfirmed = self.causes_of(failures)
        assert self._last
        return Report(
            PROGRAMS,
            self.options,
            Counter(outcome.kind for outcome in outcomes),
            tuple(faults),
            tuple(unconfirmed),
            Counter(),
            any(outcome.ran_backward for outcome in outcomes),
            next((outcome.message for outcome in outcomes if outcome.kind == "unsupported"), ""),
            time.monotonic() - started,
            self._last.logs,
            None,
            {},
        )

    def outcomes_of(self, programs: Sequence[Program], activity: str = "program") -> list[Outcome]:
        """Run each once, starting on fresh ranks."""
        runs = [SingleRun(program) for program in programs]
        self._complete(runs, activity)
        return [run.outcome for run in runs if run.outcome]

    def causes_of(self, failures: list[tuple[Program, Outcome]]) -> tuple[list[ProgramFault], list[str]]:
        """The faults, and the crashes that did not come again."""
        # An error's words and place name its cause. Any other failure has to be reduced before it can be told apart.
        groups: dict[object, list[ProgramFault]] = {}
        for number, (program, outcome) in enumerate(failures):
            fault = ProgramFault(self.options, program, outcome)
            groups.setdefault(fault.signature if outcome.raised_in else number, []).append(fault)
        shortest = [min(group, key=lambda fault: fault.size) for group in groups.values()]
        reductions = [Reduction(fault.program, fault.outcome) for fault in shortest]
        # Each further hang would cost four timeouts.
        self._complete([each for each in reductions if each.outcome.kind != "hang"], "reducing failure")

        causes: dict[str, list[tuple[ProgramFault, ProgramFault]]] = {}
        for found, reduction, group in zip(shortest, reductions, groups.values(), strict=True):
            reduced = replace(found, program=reduction.best, outcome=reduction.outcome, programs=len(group))
            causes.setdefault(reduced.signature, []).append((reduced, found))
        faults, unconfirmed = [], []
        for number, members in enumerate(causes.values(), 1):
            self.progress(f"confirming cause {number} of {len(causes)}")
            fault = self._confirmed(*min(members, key=lambda pair: pair[0].size))
            # A crash can come from outside.
            if fault.outcome.kind == "crash" and not fault.is_repeatable:
                unconfirmed.append(f"{fault.outcome.symptom} in {', '.join(fault.program.labels)}")
            else:
                faults.append(replace(fault, programs=sum(reduced.programs for reduced, _ in members)))
        return faults, unconfirmed

    def _confirmed(self, reduced: ProgramFault, found: ProgramFault) -> ProgramFault:
        """The first of the two that fresh ranks show again. A hang has come twice already."""
        if found.outcome.kind == "hang":
            return found
        for fault in (reduced, found):
            (outcome,) = self.outcomes_of([fault.program], activity="")
            if outcome.is_like(fault.outcome):
                return fault
        return replace(reduced, is_repeatable=False)

    def _complete(self, searches: Sequence[Search], activity: str) -> None:
        """When a program loses the ranks, new ones go on. After a timeout, it first gets another try with more time."""
        done = 0
        slow: Program | None = None

        def record(outcome: Outcome) -> None:
            nonlocal done
            searches[done].record(outcome)
            while done < len(searches) and not searches[done].candidate:
                done += 1
                if activity and (done % 10 == 0 or done == len(searches)):
                    self.progress(f"{activity} {done} of {len(searches)}")

        searches = [search for search in searches if search.candidate]
        while done < len(searches):
            is_second_try = searches[done].candidate == slow
            timeout = second_timeout(self.options.timeout) if is_second_try else self.options.timeout
            batch = searches[done : done + (1 if is_second_try else _SEARCHES_PER_JOB)]
            job_result = self._run(RunSearches(batch, replace(self.options, timeout=timeout)), record)
            if not job_result.failures:
                continue
            if not job_result.logs[0].messages or not batch[-1].candidate:  # No program was running.
                raise InternalError.of(job_result.failures[0].summary, job_result.failures[0].detail)
            outcome = outcome_of_lost_ranks(job_result)
            if outcome.kind == "hang" and searches[done].candidate != slow:
                slow = searches[done].candidate
            else:
                record(outcome)

    def _run(self, task: RunSearches, record: Callable[[Outcome], None]) -> JobResult:
        refusals: list[UsageError] = []

        def on_message(rank: int, note: Any) -> None:
            if isinstance(note, Outcome):
                record(note)
            elif isinstance(note, UsageError):
                refusals.append(note)

        warm = ["compile", "dtensor", RunSearches.__module__]
        if self.options.backend == "inductor":
            warm.append("inductor")
        ranks = self.options.mesh.world_size
        with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
            self._last = self.pool.run(
                task, ranks, Path(folder), MAX_TIMEOUT, warm, on_message=on_message, disposable=True
            )
        if refusals:
            raise refusals[0]
        return self._last
