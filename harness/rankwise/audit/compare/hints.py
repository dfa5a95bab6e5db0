"""Hints at a mismatch's cause. Each is given only if the counts, the rates or the norms fit it."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from rankwise.audit.causes import Hint, Statement, say
from rankwise.audit.compare.pair import Pair
from rankwise.audit.data import rows
from rankwise.audit.limits import CLIPPED_WITHIN, FACTOR_FIT, RATE_TOLERANCE
from rankwise.audit.trace.store import RecordedShard
from rankwise.audit.trace.trace import Trace
from rankwise.records.findings import Finding
from rankwise.records.patterns import CommonFactor, Pattern


def hints_for_gradients(
    pair: Pair, step: int, findings: Sequence[Finding], patterns: Sequence[Pattern]
) -> list[Statement]:
    hints = list(_ties(pair, {finding.name for finding in apart_from_common_factor(findings, patterns)}))
    if pair.is_same_command or not all(finding.factor for finding in findings if finding.kind.is_gradient):
        return hints
    common = common_factor(patterns)
    return hints + (list(_clipping(pair, step)) or list(_counts(pair, step, common.factor) if common else ()))


def common_factor(patterns: Sequence[Pattern]) -> CommonFactor | None:
    """The judge finds at most one."""
    return next((pattern for pattern in patterns if isinstance(pattern, CommonFactor)), None)


def apart_from_common_factor(findings: Sequence[Finding], patterns: Sequence[Pattern]) -> list[Finding]:
    """The findings that a factor common to most gradients does not explain."""
    common = common_factor(patterns)
    if not common or 2 * common.count <= common.total:
        return list(findings)
    return [each for each in findings if not math.isclose(each.factor or 0, common.factor, rel_tol=FACTOR_FIT)]


def _ties(pair: Pair, wrong: set[str]) -> Iterator[Statement]:
    own, theirs = pair.subject.features.ties, pair.reference.features.ties
    for names in sorted(own ^ theirs):
        if wrong.intersection(names):
            tied, untied = ("here", pair.called) if names in own else (pair.called, "here")
            yield say(Hint.TIE, names=" and ".join(names), tied=tied, untied=untied)


def _norm(shards: Iterable[RecordedShard]) -> float:
    """Replicas and tied names count once."""
    squares = {(each.box, each.tensor.checksum): each.tensor.squares for each in shards if each.tensor}
    return math.sqrt(sum(squares.values()))


def _is_clipped(norm: float) -> bool:
    return 0 < norm < math.inf and math.isclose(norm, float(f"{norm:.2g}"), rel_tol=CLIPPED_WITHIN)


def _clipping(pair: Pair, step: int) -> Iterator[Statement]:
    norm, expected = (_norm(trace.joined(step).gradients) for trace in (pair.subject, pair.reference))
    if math.isclose(norm, expected, rel_tol=CLIPPED_WITHIN):
        return
    largest_on_a_rank = max(_norm(own.gradients) for own in pair.subject.at(step).values())
    if _is_clipped(expected) and largest_on_a_rank <= expected * (1 + CLIPPED_WITHIN) < norm:
        yield say(Hint.CLIPPED_PER_RANK, limit=expected, norm=norm)
    elif _is_clipped(norm) or _is_clipped(expected):
        words = {(True, True): "each", (True, False): "the former", (False, True): "the latter"}
        who = words[_is_clipped(norm), _is_clipped(expected)]
        yield say(Hint.CLIPPED_OTHERWISE, norm=norm, expected=expected, who=who)


def _microbatches(trace: Trace, step: int) -> int:
    return max(max(len(own.activity.losses) for own in trace.at(step).values()), 1)


def _rank_counts(trace: Trace, step: int) -> set[int]:
    """All ranks, and those with rows of their own."""
    return {len(trace.ranks), len(rows.distinct_batches(trace, step))} - {0, 1}


def loss_ratio(pair: Pair, step: int) -> float | None:
    """The step's loss, as a mean over the ranks, against the reference's."""
    totals = []
    for trace in (pair.subject, pair.reference):
        losses = [own.activity.losses for own in trace.at(step).values()]
        sums = [sum(loss or 0.0 for loss in own) for own in losses if own and None not in own]
        totals.append(statistics.fmean(sums) if sums else 0.0)
    return totals[0] / totals[1] if all(totals) else None


def _counts(pair: Pair, step: int, factor: float) -> Iterator[Statement]:
    """A wrong count of micro-batches scales the loss. A wrong reduction over the ranks leaves the loss as it is."""

    def fits(number: float, value: float | None = factor) -> bool:
        return value is not None and number != 1 and math.isclose(value, number, rel_tol=FACTOR_FIT)

    ratio = loss_ratio(pair, step)
    loss_is_scaled = fits(factor, ratio)
    own, theirs = (_microbatches(trace, step) for trace in (pair.subject, pair.reference))
    ranks = _rank_counts(pair.subject, step)
    # A pipeline scales its gradients, and not its losses.
    is_pipeline = len({frozenset(each.rates) for each in pair.subject.at(step).values()}) > 1
    if fits(own / theirs) and own > theirs and (loss_is_scaled or ratio is None or is_pipeline):
        yield say(Hint.SUM_OVER_MICROBATCHES, count=round(own / theirs))
    elif fits(own / (usual := _microbatches(pair.subject, max(step - 1, 1)))):
        yield say(Hint.SHORT_WINDOW, count=own, usual=usual)
    elif fits(1 / own) and (loss_is_scaled or not any(fits(1 / each) for each in ranks)):
        yield say(Hint.DIVIDED_BY_MICROBATCHES, count=own)
    else:
        for number in ranks:
            if fits(number):
                yield say(Hint.LOSS_TIMES_RANKS if loss_is_scaled else Hint.SUM_OVER_RANKS, ranks=number)
            elif fits(1 / number):
                yield say(Hint.DIVIDED_BY_RANKS, ranks=number)


def hints_for_rate(pair: Pair, step: int, name: str) -> list[Statement]:
    own = [pair.subject.rates(number).get(name, math.nan) for number in pair.subject.steps]
    theirs = [pair.reference.rates(number).get(name, math.nan) for number in pair.reference.steps]
    counts = {number: ["rank"] for number in _rank_counts(pair.subject, step)}
    counts.setdefault(_microbatches(pair.subject, step), []).append("micro-batch")
    hints = []
    for number, units in counts.items():
        scaled = zip(own, (rate * number for rate in theirs), strict=False)
        hurried = list(zip(own, theirs[::number], strict=False))
        is_hurried = len(hurried) >= step and all(math.isclose(*rates, rel_tol=RATE_TOLERANCE) for rates in hurried)
        if "rank" in units and all(math.isclose(*rates, rel_tol=RATE_TOLERANCE) for rates in scaled):
            hints.append(say(Hint.RATE_TIMES_RANKS, ranks=number))
        elif number > 1 and is_hurried:
            hints.append(say(Hint.SCHEDULE_RUNS_FAST, times=number, unit=" or ".join(units)))
    return hints
