"""`reference`: the command trains as the one of `--against` does."""

import math
import statistics
from collections.abc import Iterator

from rankwise.audit.causes import Cause, Obstacle, say
from rankwise.audit.compare.against import against
from rankwise.audit.compare.ownership import divergence, own_tensors, why_rejoined
from rankwise.audit.compare.steps import compare_runs
from rankwise.audit.data import rows
from rankwise.audit.data.epochs import is_cut
from rankwise.audit.results import CannotCheck, Inconclusive, Problem, Result, cannot_tell
from rankwise.audit.runner import Runner, is_in_effect
from rankwise.audit.runs import Feature
from rankwise.audit.trace.aligned import own_name
from rankwise.audit.trace.trace import Trace
from rankwise.judge.rule import FULL

_CALLED = "in the reference"


def check(runner: Runner) -> Iterator[Result]:
    pair = runner.once(against)
    # The command's own epoch, since a rerun is stopped before it can see its end.
    (own, has_ended), (theirs, _) = rows.epoch_steps(runner.first), rows.epoch_steps(pair.reference)
    has_same_batch = rows.global_batch(runner.first) == rows.global_batch(pair.reference)
    if has_ended and has_same_batch and own + rows.epoch_slack(runner.first) < theirs:
        # Replay gives the reference the command's rows, and so would hide those that the command never sees.
        yield Problem(say(Cause.SHORT_EPOCH, steps=own, expected=theirs, reference=_CALLED), may_be_the_cut=True)
    if obstacle := _why_not_comparable(runner, pair.subject, pair.reference):
        yield obstacle
        return
    unproven = [join.name for join in pair.reference.spec.alignment.joins if not join.is_proven]
    is_in_doubt = unproven and not _losses_agree(pair.subject, pair.reference)
    # Replicas that differ make every module differ.
    locates = not is_in_doubt and runner.once(divergence).weights.keys() <= runner.once(own_tensors)
    for result in compare_runs(runner, pair.subject, pair.reference, _CALLED, locates):
        if isinstance(result, Problem) and is_in_doubt:
            raise CannotCheck(cannot_tell(Obstacle.UNPROVEN_JOIN, name=unproven[0]))
        yield result


def _why_not_comparable(runner: Runner, subject: Trace, reference: Trace) -> Inconclusive | None:
    first = runner.first
    alignment = reference.spec.alignment
    if is_cut(first) and (not is_cut(reference) or rows.epoch_starts(subject) != rows.epoch_starts(reference)):
        return cannot_tell(Obstacle.OTHER_CUT, may_be_the_cut=True)
    if is_in_effect(Feature.RANDOMNESS, subject):
        return cannot_tell(Obstacle.RANDOMNESS_STAYS_ON)
    if why_rejoined(first, runner.once(divergence)):
        return cannot_tell(Obstacle.TRAINS_APART)
    own = runner.once(own_tensors) - {own_name(join.name, alignment) for join in alignment.joins}
    return cannot_tell(Obstacle.OWN_TENSOR, name=min(own)) if own else None


def _first_loss(trace: Trace) -> float:
    """The mean over the ranks that have a loss of their own."""
    return statistics.fmean({sum(filter(None, own.activity.losses)) for own in trace.at(1).values()})


def _losses_agree(subject: Trace, reference: Trace) -> bool:
    return bool(_first_loss(subject)) and math.isclose(_first_loss(subject), _first_loss(reference), rel_tol=FULL.floor)
