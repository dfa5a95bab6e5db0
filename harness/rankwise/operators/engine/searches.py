"""The searches that all kinds of trial share: run some, repeat a failure, and reduce it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rankwise.operators.engine.fault import AnyTrial, Fault, Search, Trial
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.outcome import Outcome


def run_each(trials: Sequence[Trial], runner: TrialRunner) -> Search[list[Outcome]]:
    outcomes = []
    for trial in trials:
        outcomes.append((yield trial.run))
    return outcomes


def repeat(fault: Fault[Any], runner: TrialRunner) -> Search[Outcome]:
    """The outcome of the fault's trial, after the earlier ones."""
    _prepare(fault, runner)
    outcomes = yield from run_each([*fault.earlier, fault.trial], runner)
    return outcomes[-1]


def simplify(fault: Fault[Any], runner: TrialRunner) -> Search[Fault[Any]]:
    """The fault in its simplest trial, and diagnosed."""
    _prepare(fault, runner)
    trial, outcome = yield from reduce(fault.trial, fault.outcome, fault.max_reductions)
    return (yield from replace(fault, trial=trial, outcome=outcome).diagnosed())


def _prepare(fault: Fault[Any], runner: TrialRunner) -> None:
    fault.prepare(runner)
    runner.compiles &= fault.outcome.stage == "compiled" or bool(fault.earlier)


def reduce(trial: AnyTrial, failure: Outcome, limit: int | None = None) -> Search[tuple[AnyTrial, Outcome]]:
    """The simplest trial that fails as this one does, and its outcome."""
    trial = trial.until(failure)
    tried: set[object] = set()
    candidates = trial.simpler()
    for _ in itertools.islice(itertools.count(), limit):
        untried = (pair for pair in candidates if pair[1] != trial and tried.isdisjoint(pair))
        if (change := next(untried, None)) is None:
            break
        tried.update(change)
        outcome = yield change[1].run
        if outcome.is_like(failure):
            trial, failure = change[1].until(outcome), outcome
            candidates = trial.simpler()
        elif outcome.kind == "hang":  # Each further one would cost as long.
            break
    return trial, failure
