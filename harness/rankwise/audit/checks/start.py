"""`start`: the starting weights are the reference's, or are drawn like them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.audit import limits
from rankwise.audit.causes import Cause, Obstacle, say
from rankwise.audit.compare.against import against
from rankwise.audit.results import Passed, Problem, Result, cannot_tell, count
from rankwise.audit.runner import Runner
from rankwise.audit.trace.aligned import aligned
from rankwise.audit.trace.events import Moments
from rankwise.audit.trace.trace import Trace
from rankwise.judge.shard import Key
from rankwise.records.findings import Finding, Reason

# Two tensors whose means and spreads agree to this are taken to be equal.
_EQUAL = 1e-9
# A variance below this fraction of the mean square is all that rounding has left of a constant.
_CONSTANT = 1e-13
_NORMAL_KURTOSIS = 3.0


@dataclass(frozen=True)
class Distribution:
    """How a tensor's elements are distributed."""

    elements: int
    mean: float
    spread: float
    kurtosis: float

    @classmethod
    def of(cls, parts: set[Moments]) -> "Distribution":
        elements = sum(part.elements for part in parts)
        first, second, third, fourth = (
            sum(sums) / elements for sums in zip(*(part.sums for part in parts), strict=True)
        )
        variance = second - first**2
        if variance <= _CONSTANT * second:
            return cls(elements, first, 0.0, _NORMAL_KURTOSIS)
        central = fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4
        return cls(elements, first, math.sqrt(variance), max(central / variance**2, _NORMAL_KURTOSIS))

    def equals(self, other: "Distribution") -> bool:
        scale = _EQUAL * (abs(self.mean) + self.spread)
        return abs(self.mean - other.mean) <= scale and abs(self.spread - other.spread) <= scale

    def is_drawn_like(self, other: "Distribution") -> bool:
        elements = min(self.elements, other.elements)
        if elements == 1:
            return True
        if not self.spread or not other.spread:
            return self.spread == other.spread and math.isclose(self.mean, other.mean, rel_tol=limits.LEAST_EFFECT)
        limit = limits.STANDARD_ERRORS * (1 + limits.SMALL_TENSOR / elements)
        mean_error = math.hypot(*(each.spread / math.sqrt(each.elements) for each in (self, other)))
        spread_error = math.hypot(*(math.sqrt((each.kurtosis - 1) / each.elements) / 2 for each in (self, other)))
        means_agree = abs(self.mean - other.mean) <= max(limit * mean_error, limits.LEAST_EFFECT * other.spread)
        spreads_agree = abs(math.log(self.spread / other.spread)) <= max(limit * spread_error, limits.LEAST_EFFECT)
        return means_agree and spreads_agree


def check(runner: Runner) -> Iterator[Result]:
    reference = runner.once(against).reference
    own = _distributions(aligned(runner.first, reference.spec.alignment))
    theirs = _distributions(reference)
    # A tensor that is not finite is `finite`'s to report.
    finite = [key for key in own if math.isfinite(own[key].mean)]
    keys = [key for key in finite if key in theirs and not runner.ignores_parameter(key.name)]
    unequal = [key for key in keys if not own[key].equals(theirs[key])]
    if unlike := [key for key in unequal if not own[key].is_drawn_like(theirs[key])]:
        first, expected = own[unlike[0]], theirs[unlike[0]]
        what = say(
            Cause.UNLIKE_START,
            name=unlike[0].name,
            mean=first.mean,
            spread=first.spread,
            expected_mean=expected.mean,
            expected_spread=expected.spread,
        )
        yield Problem(what, 1, [Finding(*key, tuple(runner.first.ranks), Reason.UNLIKE_START) for key in unlike])
    if not keys:
        yield cannot_tell(Obstacle.NO_FINITE_START)
    elif unequal:
        yield Passed(f"{len(unequal)} of {count(len(keys), 'tensor')} are not equal, but drawn alike")
    else:
        yield Passed(f"all {count(len(keys), 'tensor')} are equal")


def _distributions(trace: Trace) -> dict[Key, Distribution]:
    """Equal shards count once, whether they are replicas or were drawn from one seed."""
    parts: dict[Key, set[Moments]] = {}
    for rank in trace.ranks.values():
        for (key, _), moments in rank.started.moments.items():
            if moments.elements:
                parts.setdefault(key, set()).add(moments)
    return {key: Distribution.of(own) for key, own in parts.items()}
