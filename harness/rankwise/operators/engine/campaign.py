"""Runs in the controller: run a source's trials, and find the causes of those that fail."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from rankwise.operators.engine import searches
from rankwise.operators.engine.driver import Driver
from rankwise.operators.engine.fault import Fault
from rankwise.operators.engine.report import Report
from rankwise.operators.options import OpsOptions, is_case
from rankwise.operators.outcome import Outcome
from rankwise.ranks.pool import Pool
from rankwise.runner.source import CaseSource

Progress = Callable[[str], None]
# Of the trials that fail alike, so many of the smallest are tried again on fresh ranks.
_TRIALS_TO_REPEAT = 2


class TrialSource(Protocol):
    """One operator, or the programs of one seed."""

    @property
    def name(self) -> str: ...

    @property
    def options(self) -> OpsOptions: ...

    def warm(self, pool: Pool) -> list[str]:
        """The modules that its ranks need."""

    def run(self, driver: Driver, progress: Progress) -> tuple[list[Outcome], list[Fault[Any]]]:
        """The outcomes of all trials, and the failures among them."""


class Campaign:
    def __init__(self, pool: Pool, source: TrialSource, progress: Progress = lambda text: None) -> None:
        self.source = source
        self.progress = progress
        self.driver = Driver(pool, source.options, source.warm(pool))

    def report(self) -> Report:
        started, name = time.monotonic(), self.source.name
        case_digest = CaseSource(name).digest() if is_case(name) else None
        outcomes, failures = self.source.run(self.driver, self.progress)
        faults, unconfirmed = self.causes_of(failures)
        passes = [outcome for outcome in outcomes if outcome.kind == "pass"]
        return Report(
            name,
            self.source.options,
            counts=Counter(outcome.kind for outcome in outcomes),
            faults=tuple(faults),
            unconfirmed=tuple(unconfirmed),
            unjudged=Counter(what for outcome in passes for what in outcome.unjudged),
            ran_backward=any(outcome.ran_backward for outcome in passes),
            declined=next((outcome.message for outcome in outcomes if outcome.kind == "unsupported"), ""),
            seconds=time.monotonic() - started,
            logs=self.driver.logs,
            case_digest=case_digest,
            imports=self.driver.imports,
        )

    def causes_of(self, failures: Sequence[Fault[Any]]) -> tuple[list[Fault[Any]], list[str]]:
        """One fault for each cause, and the crashes that did not come again: those may have come from outside."""
        groups: dict[Hashable, list[Fault[Any]]] = {}
        for failure in failures:
            groups.setdefault(failure.likely_cause, []).append(failure)
        causes: dict[Hashable, list[Fault[Any]]] = {}
        unconfirmed = []
        for number, group in enumerate(groups.values(), 1):
            self.progress(f"reducing failure {number} of {len(groups)}")
            fault = self._earlier_cause(group, [same[0] for same in causes.values()]) or self._fault_of(group)
            if fault.outcome.kind == "crash" and not fault.is_repeatable:
                unconfirmed.append(f"{fault.outcome.symptom} in {fault.trial}")
            else:
                # A known bug must not stand for a new one that ends in the same exception.
                bug = fault.known_bug
                causes.setdefault((fault.signature, bug and bug.name), []).append(replace(fault, trials=len(group)))
        faults = [
            replace(min(same, key=lambda fault: fault.trial.size), trials=sum(fault.trials for fault in same))
            for same in causes.values()
        ]
        return faults, unconfirmed

    def _earlier_cause(self, group: list[Fault[Any]], causes: list[Fault[Any]]) -> Fault[Any] | None:
        """A cause that a lone failure holds, and without which it passes. That takes one run, and a reduction many."""
        for cause in causes if len(group) == 1 else ():
            if (rest := group[0].apart_from(cause)) and not self._repeated(replace(group[0], trial=rest), ()):
                return cause
        return None

    def _fault_of(self, group: list[Fault[Any]]) -> Fault[Any]:
        smallest = sorted(group, key=lambda fault: fault.trial.until(fault.outcome).size)
        if group[0].outcome.kind == "hang":  # It has come twice already, and each further try would take as long.
            return replace(smallest[0], earlier=())
        for seen in smallest[:_TRIALS_TO_REPEAT]:
            if alone := self._repeated(seen, ()):
                return self._simplified(alone)
            if seen.earlier and (after_others := self._repeated(seen, seen.earlier)):
                return self._after_fewest(after_others)
        return replace(smallest[0], earlier=(), is_repeatable=False)

    def _repeated(self, seen: Fault[Any], earlier: tuple[Any, ...]) -> Fault[Any] | None:
        """The fault as fresh ranks show it after these trials. Any failure will do: memory may be corrupt."""
        fault = replace(seen, earlier=earlier)
        outcome = self.driver.complete(functools.partial(searches.repeat, fault))
        return replace(fault, outcome=outcome) if outcome.is_fault else None

    def _simplified(self, fault: Fault[Any]) -> Fault[Any]:
        simplest = self.driver.complete(functools.partial(searches.simplify, fault))
        # One run of a reduction may owe its failure to those before it.
        is_real = simplest.trial == fault.trial or self._repeated(simplest, ())
        return simplest if is_real else fault

    def _after_fewest(self, fault: Fault[Any]) -> Fault[Any]:
        """Halve the earlier trials for as long as the fault stays."""
        while (middle := len(fault.earlier) // 2) > 0:
            halves = fault.earlier[middle:], fault.earlier[:middle]
            if not (shorter := next(filter(None, (self._repeated(fault, half) for half in halves)), None)):
                break
            fault = shorter
        return fault
