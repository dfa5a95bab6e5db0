"""`reference`: the command trains as the one of `--against` does."""

import math
import statistics
from collections.abc import Iterator

from rankwise.audit import rows
from rankwise.audit.against import against
from rankwise.audit.alignment import own_name
from rankwise.audit.compare_runs import compare_runs
from rankwise.audit.epochs import is_cut
from rankwise.audit.ownership import averages_weights, divergence, own_tensors
from rankwise.audit.results import NotChecked, Problem, Result
from rankwise.audit.runner import Runner, is_in_effect
from rankwise.audit.trace.spec import Feature
from rankwise.audit.trace.trace import Trace

# Two forwards are the same if their losses agree to this.
_SAME_LOSS = 1e-5


def check(runner: Runner) -> Iterator[Result]:
    pair = runner.once(against)
    if obstacle := _why_not_comparable(runner, pair.subject, pair.reference):
        yield obstacle
        return
    unproven = [join.name for join in pair.reference.spec.alignment.joins if not join.is_proven]
    # Replicas that differ make every module differ.
    locates = runner.once(divergence).weights.keys() <= runner.once(own_tensors)
    for result in compare_runs(runner, pair.subject, pair.reference, "in the reference", locates):
        if isinstance(result, Problem) and unproven and not _losses_agree(pair.subject, pair.reference):
            yield NotChecked(
                f"{unproven[0]} is sliced by hand, and neither the starting weights nor the first loss prove how its"
                " slices join; give both commands the same starting weights",
                is_needed=True,
            )
        else:
            yield result


def _why_not_comparable(runner: Runner, subject: Trace, reference: Trace) -> NotChecked | None:
    first = runner.first
    found = runner.once(divergence)
    alignment = reference.spec.alignment
    joined = {own_name(join.name, alignment) for join in alignment.joins}
    has_rates = any(rate for step in first.steps for rate in first.rates(step).values())
    if is_cut(first) and (not is_cut(reference) or rows.epoch_starts(subject) != rows.epoch_starts(reference)):
        return NotChecked("the two commands' epochs could not be shortened alike", is_needed=True, may_be_the_cut=True)
    if is_in_effect(Feature.RANDOMNESS, subject):
        reason = "the model draws random numbers, which cannot be switched off while it is compiled or recomputed"
    elif averages_weights(first, found):
        reason = "the ranks train apart, as in local SGD, which one process does not"
    elif found.gradients and not found.weights and has_rates:
        reason = "the optimizer reduces the gradients itself, so those before its step are not the reference's"
    elif own := runner.once(own_tensors) - joined:
        reason = f"{min(own)} is each rank's own; give each a name of its own in both commands, or --ignore it"
    else:
        return None
    return NotChecked(reason, is_needed=True)


def _first_loss(trace: Trace) -> float:
    """The mean over the ranks that have a loss of their own."""
    return statistics.fmean({sum(filter(None, own.activity.losses)) for own in trace.at(1).values()})


def _losses_agree(subject: Trace, reference: Trace) -> bool:
    return bool(_first_loss(subject)) and math.isclose(_first_loss(subject), _first_loss(reference), rel_tol=_SAME_LOSS)
