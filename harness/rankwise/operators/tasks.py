"""Runs in a rank: the jobs of `rankwise ops`. The first rank notes each trial as it starts, and then its outcome."""

import warnings
from dataclasses import dataclass, replace

from rankwise.internals import distributed, dynamo
from rankwise.operators.bench import Bench, Entered
from rankwise.operators.culprit import find_culprit
from rankwise.operators.options import Options, is_case
from rankwise.operators.outcome import Outcome
from rankwise.operators.samples import operator_names, samples_of
from rankwise.operators.trials import Chooser, Trial
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import UsageError
from rankwise.runner.imports import note_imports

_MOST_SHRINKS_EAGER, _MOST_SHRINKS_COMPILED = 60, 2


@dataclass(frozen=True)
class Position:
    """`rounds_used` counts the earlier rounds that had trials, which is what --samples bounds."""

    round: int = 0
    trial: int = 0
    rounds_used: int = 0


@dataclass(frozen=True)
class Began:
    position: Position
    # None while the round's trials are being chosen.
    trial: Trial | None


@dataclass(frozen=True)
class Reduced:
    trial: Trial
    outcome: Outcome
    culprit: str | None = None
    needs_dynamic: bool = False


def _tell(context: RankContext, note: object) -> None:
    if context.config.rank == 0:
        context.send(note)


def _join(context: RankContext) -> None:
    warnings.simplefilter("ignore")
    context.init_process_group()


def unknown_backend(name: str | None) -> UsageError | None:
    if name in (None, *dynamo.backend_names()):
        return None
    return UsageError(f"no compile backend {name!r}; there are {', '.join(dynamo.backend_names())}")


@dataclass(frozen=True)
class ListNames:
    asked: list[str]
    backend: str | None

    def __call__(self, context: RankContext) -> None:
        _join(context)
        try:
            context.send(unknown_backend(self.backend) or operator_names(self.asked))
        except UsageError as error:
            context.send(error)


@dataclass(frozen=True)
class Search:
    """An operator's trials from `start` on, until they are done or the ranks have parted."""

    name: str
    options: Options
    start: Position

    def __call__(self, context: RankContext) -> None:
        _join(context)
        note_imports(context.send)
        bench = Bench(context, self.options, patience=1)
        try:
            samples, may_vary = samples_of(self.name, self.options.seed, context.device)
            chooser = Chooser(samples, may_vary, is_case(self.name), self.options, context.device)
        except UsageError as error:
            return _tell(context, error)
        used = self.start.rounds_used
        for number in range(self.start.round, chooser.count):
            if used >= self.options.samples:
                break
            _tell(context, Began(Position(number, 0, used), None))
            context.limit_time(self.options.timeout)
            trials = chooser.trials(number)
            for index in range(self.start.trial if number == self.start.round else 0, len(trials)):
                _tell(context, Began(Position(number, index, used), trials[index]))
                outcome = bench.run(trials[index])
                _tell(context, outcome)
                if outcome.parted:
                    return None
                if outcome.kind == "unsupported" and trials[index].is_replicated:
                    break
            used += bool(trials)
        return None


@dataclass(frozen=True)
class Confirm:
    """Run `trials` in order. If the last is at fault as `seen` was, reduce it, and look for its cause."""

    name: str
    options: Options
    trials: tuple[Trial, ...]
    seen: Outcome

    def __call__(self, context: RankContext) -> None:
        _join(context)
        bench = Bench(context, self.options, patience=3)
        if self.trials[0].samples[0].prelude:
            samples_of(self.name, self.options.seed, context.device)  # It defines what the prelude names.
        for trial in self.trials[:-1]:
            bench.run(trial)
        _tell(context, Began(Position(), self.trials[-1]))
        best = Reduced(self.trials[-1], bench.run(self.trials[-1]))
        _tell(context, best.outcome)
        if len(self.trials) > 1 or best.outcome.parted or not best.outcome.is_like(self.seen):
            return
        if best.outcome.stage == "parallel":
            bench.options = replace(self.options, backend=None)
        best = self._shrunk(bench, best)
        _tell(context, Entered(best.outcome.stage))
        distributed.clear_sharding_cache()
        if best.outcome.stage == "parallel":
            context.limit_time(self.options.timeout)
            _tell(context, replace(best, culprit=find_culprit(bench, best.trial)))
        elif self.options.is_dynamic:
            bench.options = replace(self.options, is_dynamic=False)
            _tell(context, replace(best, needs_dynamic=bench.run(best.trial).kind == "pass"))

    def _shrunk(self, bench: Bench, best: Reduced) -> Reduced:
        """Each gain is noted at once, since the next attempt may be the end of these ranks."""
        candidates = best.trial.simpler()
        for _ in range(_MOST_SHRINKS_COMPILED if bench.options.backend else _MOST_SHRINKS_EAGER):
            if (trial := next(candidates, None)) is None:
                break
            distributed.clear_sharding_cache()
            outcome = bench.run(trial)
            if outcome.parted:
                bench.context.finish()
            if outcome.is_like(best.outcome):
                best, candidates = Reduced(trial, outcome), trial.simpler()
                _tell(bench.context, best)
        return best
