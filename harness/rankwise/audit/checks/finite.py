"""`finite`: the starting weights, the gradients and the updated weights are finite."""

import math
from collections.abc import Iterable, Iterator, Mapping

from rankwise.audit.causes import Cause, Hint, say
from rankwise.audit.compare.locate import first_nonfinite_module
from rankwise.audit.compare.soundness import is_nonfinite
from rankwise.audit.data import rows
from rankwise.audit.results import Passed, Problem, Result, count, findings_for
from rankwise.audit.runner import Runner
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import grouped
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.verdict import Location


def check(runner: Runner) -> Iterator[Result]:
    trace = runner.first
    # A frozen weight may hold an infinite mask.
    starts = {
        number: [*rank.started.weights, *filter(_is_weight_with_nan, rank.started.others)]
        for number, rank in trace.ranks.items()
    }
    if findings := _nonfinite(runner, starts):
        module, _, own = findings[0].name.rpartition(".")
        place = Location(module, f"starting {own}")
        yield Problem(say(Cause.NONFINITE_START), 1, findings, hints=[say(Hint.LOCATION, place=place)], place=place)
    for step in trace.steps:
        if findings := _nonfinite(runner, {rank: own.gradients for rank, own in trace.at(step).items()}):
            yield _nonfinite_gradients(runner, step, findings)
        if findings := _nonfinite(runner, {rank: own.weights for rank, own in trace.at(step).items()}):
            yield Problem(say(Cause.NONFINITE_UPDATE), step, findings, may_be_the_cut=_before_the_end(runner, step))
    skipped = sum(map(trace.overflowed, trace.steps))
    if skipped == trace.last_step:
        yield Problem(say(Cause.ALWAYS_SKIPPED, steps=skipped), 1)
    more = f", apart from {skipped} that the scaler skipped" if skipped else ""
    yield Passed(f"the weights and gradients of {count(trace.last_step - skipped, 'step')}{more}")


def _is_weight_with_nan(shard: RecordedShard) -> bool:
    return shard.key.kind is TensorKind.WEIGHT and shard.tensor is not None and math.isnan(shard.tensor.largest)


def _nonfinite(runner: Runner, shards: Mapping[int, Iterable[RecordedShard]]) -> list[Finding]:
    ranks = grouped((shard.key, rank) for rank, own in shards.items() for shard in filter(is_nonfinite, own))
    return findings_for({key: ranks[key] for key in ranks if not runner.ignored.covers(key)}, Reason.NONFINITE)


def _nonfinite_gradients(runner: Runner, step: int, findings: list[Finding]) -> Problem:
    for rank, own in runner.first.at(step).items():
        for name, argument in (pair for forward in own.training_forwards for pair in forward.arguments.items()):
            if argument.has_nan:
                return Problem(say(Cause.NONFINITE_INPUT, argument=name), step, findings, ranks=[rank])
    place, rank = first_nonfinite_module(runner, step) or (None, 0)
    hints = [say(Hint.PLACE, place=place, ranks=f"rank {rank}")] if place else []
    what = say(Cause.NONFINITE_GRADIENTS)
    return Problem(what, step, findings, hints=hints, place=place, may_be_the_cut=_before_the_end(runner, step))


def _before_the_end(runner: Runner, step: int) -> bool:
    """A shorter epoch may shorten the warm-up, so that training diverges. A run with whole epochs gets this far too."""
    return 1 < step < min(rows.epoch_starts(runner.first), default=runner.first.last_step)
