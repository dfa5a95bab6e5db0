"""One operator as a source of trials."""

import functools
from dataclasses import dataclass
from typing import Any

from rankwise.internals import opinfo
from rankwise.operators.engine.campaign import Progress
from rankwise.operators.engine.driver import Driver
from rankwise.operators.engine.fault import Fault, Search
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.options import OpsOptions, is_case
from rankwise.operators.outcome import Outcome
from rankwise.operators.single.fault import OperatorFault
from rankwise.operators.single.planner import TrialPlanner
from rankwise.operators.single.samples import operator_names, samples_of
from rankwise.operators.single.trial import OperatorTrial
from rankwise.ranks.pool import Pool
from rankwise.runner.imports import note_imports


@dataclass(frozen=True)
class Operator:
    """`name` is OpInfo's, or a case file."""

    name: str
    options: OpsOptions

    def warm(self, pool: Pool) -> list[str]:
        # OpInfo asks for the GPU's capabilities, after which a fork cannot use CUDA.
        return [__name__] if is_case(self.name) or pool.machine.gpus else [__name__, opinfo.MODULE]

    def run(self, driver: Driver, progress: Progress) -> tuple[list[Outcome], list[Fault[Any]]]:
        return driver.complete(self.search)

    def search(self, runner: TrialRunner) -> Search[tuple[list[Outcome], list[Fault[Any]]]]:
        device = runner.device
        note_imports(runner.context.send)
        planner = TrialPlanner(
            *samples_of(self.name, self.options.seed, device), is_case(self.name), self.options, device
        )
        trials_of = functools.cache(planner.trials)

        def plan(variant: int, runner: TrialRunner) -> Outcome:
            """A step of the search, since the plain operator may crash on a changed sample."""
            return Outcome("pass" if trials_of(variant) else "unsupported")

        outcomes: list[Outcome] = []
        failures: list[Fault[Any]] = []
        earlier: tuple[OperatorTrial, ...] = ()
        used = 0
        for variant in range(planner.variants):
            if used == self.options.samples:
                break
            planned = yield functools.partial(plan, variant)
            earlier = () if planned.needs_new_ranks else earlier
            used += planned.kind == "pass"
            for trial in trials_of(variant) if planned.kind == "pass" else ():
                outcomes.append(outcome := (yield trial.run))
                if outcome.is_fault:
                    failures.append(OperatorFault(self.options, trial, outcome, earlier, operator=self.name))
                earlier = () if outcome.needs_new_ranks else (*earlier, trial)
                if outcome.kind == "unsupported" and trial.is_replicated:
                    break
        return outcomes, failures


def names_to_test(pool: Pool, options: OpsOptions, asked: list[str]) -> list[str]:
    """The operators that were asked for, if they exist, or else all of OpInfo's."""
    if asked and all(map(is_case, asked)):
        return asked
    return Driver(pool, options, Operator("", options).warm(pool)).complete(functools.partial(_names, asked))


def _names(asked: list[str], runner: TrialRunner) -> Search[list[str]]:
    yield from ()
    return operator_names(asked)
