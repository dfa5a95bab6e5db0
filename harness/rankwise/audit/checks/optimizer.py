"""`optimizer`: every rank steps, and what gets a gradient is stepped, and moves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Obstacle, say
from rankwise.audit.compare.soundness import trained_by_other_means, unheld_names
from rankwise.audit.results import Inconclusive, Passed, Problem, Result, cannot_tell, count, findings_for
from rankwise.audit.runner import Runner
from rankwise.audit.trace.events import Stepped
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Rank, Trace, grouped
from rankwise.judge.shard import Key
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.mesh import name_ranks


def check(runner: Runner) -> Iterator[Result]:
    trace = runner.first
    parts = (
        _idle_ranks,
        _unheld,
        _never_stepped,
        _zeroed,
        _stale_masters,
        _unmoved,
        _strays,
        _other_means,
        _zero_rates,
    )
    results = [result for part in parts if (result := part(runner))]
    yield from sorted(results, key=lambda result: not isinstance(result, Problem))
    yield Passed(f"{count(len(trace.stepped_names), 'tensor')} on {count(len(trace.ranks), 'rank')}")


def _findings(runner: Runner, ranks: Mapping[str, Sequence[int]], reason: Reason) -> list[Finding]:
    kept = {Key(TensorKind.WEIGHT, name): ranks[name] for name in ranks if not runner.ignores_parameter(name)}
    return findings_for(kept, reason)


def _calls(trace: Trace) -> list[Stepped]:
    return [call for _, _, own in trace.every_step() for call in own.calls if not call.skipped]


def _idle_ranks(runner: Runner) -> Problem | None:
    ranks = runner.first.idle_ranks
    return Problem(say(Cause.RANK_NEVER_STEPS, ranks=name_ranks(ranks)), ranks=ranks) if ranks else None


def _unheld(runner: Runner) -> Problem | None:
    trace = runner.first
    moving = trained_by_other_means(trace)
    unheld = {name: ranks for name, ranks in unheld_names(trace).items() if name not in moving}
    if not (findings := _findings(runner, unheld, Reason.NO_OPTIMIZER)):
        return None
    cause = Cause.OPTIMIZER_TOO_EARLY if any(call.strays for call in _calls(trace)) else Cause.NO_OPTIMIZER
    step = next(step for step, _, own in trace.every_step() if findings[0].name in own.began.unheld)
    return Problem(say(cause), step, findings)


def _other_means(runner: Runner) -> Inconclusive | None:
    names = [name for name in trained_by_other_means(runner.first) if not runner.ignores_parameter(name)]
    if not names:
        return None
    return cannot_tell(Obstacle.OTHER_MEANS, count=count(len(names), "parameter"), name=min(names))


def _never_stepped(runner: Runner) -> Problem | Inconclusive | None:
    trace = runner.first
    stepped = trace.stepped_names
    ranks = grouped((name, rank) for _, rank, own in trace.every_step() for name in sorted(own.began.held - stepped))
    if not (findings := _findings(runner, ranks, Reason.NOT_MOVED)):
        return None
    if trace.ended_by_itself or trace.last_step >= limits.STEPS_FOR_A_RARE_OPTIMIZER:
        return Problem(say(Cause.OPTIMIZER_NEVER_STEPS, steps=trace.last_step), trace.last_step, findings)
    steps, needed = count(trace.last_step, "step"), limits.STEPS_FOR_A_RARE_OPTIMIZER
    return cannot_tell(Obstacle.NOT_YET_STEPPED, name=findings[0].name, steps=steps, needed=needed)


def _is_zero(gradients: Iterable[RecordedShard]) -> bool:
    return all(shard.tensor is None or shard.tensor.largest == 0 for shard in gradients)


def _zeroed(runner: Runner) -> Problem | None:
    """A loss may have a weight of zero at first, so one optimizer of several counts only with its `zero_grad`."""
    calls = [call for call in _calls(runner.first) if call.gradients]
    by_optimizer = grouped((frozenset(call.rates), call) for call in calls)
    suspects = [calls, *(own for own in by_optimizer.values() if all(call.zeroed for call in own))]
    is_zeroed = any(own and all(_is_zero(call.gradients) for call in own) for own in suspects)
    return Problem(say(Cause.ZEROED), 1, ranks=list(runner.first.ranks)) if is_zeroed else None


def _stale_masters(runner: Runner) -> Problem | None:
    last = runner.first.at(runner.first.last_step)
    ranks = grouped((name, rank) for rank, own in last.items() for name in sorted(own.began.stale))
    findings = _findings(runner, ranks, Reason.NOT_MOVED)
    return Problem(say(Cause.STALE_MASTERS), runner.first.last_step, findings) if findings else None


def _unmoved(runner: Runner) -> Problem | None:
    trace = runner.first
    ranks = grouped((name, number) for number, rank in trace.ranks.items() for name in _should_have_moved(trace, rank))
    findings = _findings(runner, ranks, Reason.NOT_MOVED)
    return Problem(say(Cause.NOT_MOVED), trace.last_step, findings) if findings else None


def _should_have_moved(trace: Trace, rank: Rank) -> list[str]:
    """The unchanged weights for which some step was large enough to outlast rounding, for SGD and for Adam alike."""
    start = {(shard.key, shard.box): shard.tensor for shard in rank.started.weights}
    last_places = {}
    for shard in rank.weights_after(trace.last_step):
        before = start.get((shard.key, shard.box))
        if before and shard.tensor and before.checksum == shard.tensor.checksum and before.dtype.is_floating_point:
            last_places[shard.key.name, shard.box] = torch.finfo(before.dtype).eps * before.largest
    names = set()
    for step in map(rank.at, trace.steps):
        for shard in step.gradients:
            last_place = last_places.get((shard.key.name, shard.box))
            size = step.rates.get(shard.key.name, 0) * min(shard.tensor.largest if shard.tensor else 0.0, 1.0)
            if last_place is not None and size > limits.LAST_PLACES_OF_A_STEP * last_place:
                names.add(shard.key.name)
    return sorted(names)


def _strays(runner: Runner) -> Inconclusive | None:
    strays = max((call.strays for call in _calls(runner.first)), default=0)
    return cannot_tell(Obstacle.STRAYS, count=strays) if strays else None


def _zero_rates(runner: Runner) -> Inconclusive | None:
    """A warm-up starts at zero, so one step shows nothing. Some optimizers find their own rate, and do move."""
    trace = runner.first
    calls = _calls(trace)
    if trace.last_step < 2 or not calls or any(rate for call in calls for rate in call.rates.values()):
        return None
    starts = {each.tensor.checksum for rank in trace.ranks.values() for each in rank.started.weights if each.tensor}
    if any(each.tensor and each.tensor.checksum not in starts for each in calls[-1].weights):
        return None
    return cannot_tell(Obstacle.ZERO_RATE, steps=trace.last_step)
