"""The tasks that the ranks of `rankwise ops` run. Rank 0 reports each trial as it starts, and then its outcome."""

import warnings
from dataclasses import dataclass, replace

from rankwise.internals import distributed, dynamo
from rankwise.operators.culprit import find_culprit
from rankwise.operators.messages import Position, Reduced, StageStarted, TrialStarted
from rankwise.operators.options import Options, is_case
from rankwise.operators.outcome import Outcome
from rankwise.operators.samples import operator_names, samples_of
from rankwise.operators.trial_runner import TrialRunner
from rankwise.operators.trials import Trial, TrialPlanner
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import UsageError
from rankwise.runner.imports import note_imports

# How many simpler trials are tried for one failure.
_MAX_REDUCTIONS_EAGER = 60
_MAX_REDUCTIONS_COMPILED = 2


def _send_from_rank_0(context: RankContext, message: object) -> None:
    if context.config.rank == 0:
        context.send(message)


def _start(context: RankContext) -> None:
    warnings.simplefilter("ignore")
    context.init_process_group()


def unknown_backend(name: str | None) -> UsageError | None:
    """The refusal of a compile backend that torch does not have."""
    if name in (None, *dynamo.backend_names()):
        return None
    return UsageError(f"no compile backend {name!r}; there are {', '.join(dynamo.backend_names())}")


@dataclass(frozen=True)
class ListNames:
    """The task that checks the operators' names, or lists them all if none were asked for."""

    asked: list[str]
    backend: str | None

    def __call__(self, context: RankContext) -> None:
        _start(context)
        try:
            context.send(unknown_backend(self.backend) or operator_names(self.asked))
        except UsageError as error:
            context.send(error)


@dataclass(frozen=True)
class RunTrials:
    """The task that runs an operator's trials from `start` on, until they are done or new ranks are needed."""

    name: str
    options: Options
    start: Position

    def __call__(self, context: RankContext) -> None:
        _start(context)
        note_imports(context.send)
        runner = TrialRunner(context, self.options, grace_seconds=1)
        try:
            samples, may_vary = samples_of(self.name, self.options.seed, context.device)
            planner = TrialPlanner(samples, may_vary, is_case(self.name), self.options, context.device)
        except UsageError as error:
            _send_from_rank_0(context, error)
            return
        used = self.start.variants_used
        for variant in range(self.start.variant, planner.variants):
            if used >= self.options.samples:
                return
            _send_from_rank_0(context, TrialStarted(Position(variant, 0, used), None))
            context.limit_time(self.options.timeout)
            trials = planner.trials(variant)
            first = self.start.trial if variant == self.start.variant else 0
            for index in range(first, len(trials)):
                _send_from_rank_0(context, TrialStarted(Position(variant, index, used), trials[index]))
                outcome = runner.run(trials[index])
                _send_from_rank_0(context, outcome)
                if outcome.needs_new_ranks:
                    return
                if outcome.kind == "unsupported" and trials[index].is_replicated:
                    break
            if trials:
                used += 1


@dataclass(frozen=True)
class Reproduce:
    """The task that runs `trials` in order. If the last fails as `seen` did, it reduces it and looks for its cause."""

    name: str
    options: Options
    trials: tuple[Trial, ...]
    seen: Outcome

    def __call__(self, context: RankContext) -> None:
        _start(context)
        runner = TrialRunner(context, self.options, grace_seconds=3)
        if self.trials[0].samples[0].prelude:
            samples_of(self.name, self.options.seed, context.device)  # It defines what the prelude names.
        *earlier, failing = self.trials
        for trial in earlier:
            runner.run(trial)
        _send_from_rank_0(context, TrialStarted(Position(), failing))
        outcome = runner.run(failing)
        _send_from_rank_0(context, outcome)
        if earlier or outcome.needs_new_ranks or not outcome.is_like(self.seen):
            return
        if outcome.stage == "parallel":
            runner.options = replace(self.options, backend=None)
        smallest = _reduce(runner, Reduced(failing, outcome))
        _send_from_rank_0(context, StageStarted(outcome.stage))
        distributed.clear_sharding_cache()
        if outcome.stage == "parallel":
            context.limit_time(self.options.timeout)
            _send_from_rank_0(context, replace(smallest, culprit=find_culprit(runner, smallest.trial)))
        elif self.options.is_dynamic:
            runner.options = replace(self.options, is_dynamic=False)
            with_static_shapes = runner.run(smallest.trial)
            _send_from_rank_0(context, replace(smallest, needs_dynamic=with_static_shapes.kind == "pass"))


def _reduce(runner: TrialRunner, smallest: Reduced) -> Reduced:
    """Simplify a trial while it fails alike. Each gain is sent at once, since the next try may end these ranks."""
    candidates = smallest.trial.simpler()
    for _ in range(_MAX_REDUCTIONS_COMPILED if runner.options.backend else _MAX_REDUCTIONS_EAGER):
        if (trial := next(candidates, None)) is None:
            break
        distributed.clear_sharding_cache()
        outcome = runner.run(trial)
        if outcome.needs_new_ranks:
            runner.context.finish()
        if outcome.is_like(smallest.outcome):
            smallest = Reduced(trial, outcome)
            candidates = trial.simpler()
            _send_from_rank_0(runner.context, smallest)
    return smallest
