"""The rule that tells a fault from rounding, for one tensor. docs/parity.md works through an example.

A tensor's *size* is the RMS of its elements. Its *scaling* is the part of its error that lies along the expected
tensor: 0.001 if it is 1.001 times too large. tools/calibrate.py measures what these constants miss and falsely report.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from rankwise.judge.sums import MASK_FILL, ErrorSums, Form
from rankwise.records.findings import Details, Reason

# The noise is one sample of what rounding does. Another order of summation may give a few times as much.
NOISE_MULTIPLE = 4
# Without a tensor's huge elements, few may carry the noise, which makes it a worse sample.
_NOISE_MULTIPLE_WITHOUT_HUGE = NOISE_MULTIPLE**2
# An error above both of these is beyond any accident of rounding, and needs no confirmation.
_GROSS_FRACTION_OF_SIZE = 0.1
_GROSS_MULTIPLE_OF_ALLOWED = 100
# With noise above this fraction of its size, a tensor is taken to be zero in exact arithmetic.
_ALL_NOISE_FRACTION = 0.5
# A tensor is called scaled if a scaling explains this much of its error.
_SCALED_FRACTION_OF_ERROR = 0.9
# Rounding moves an argmax here and there. It does not explain this fraction of a tensor's integers.
_MAX_FRACTION_OF_INTEGERS = 0.25
# A scaling counts once it is this many standard deviations from what noise alone gives.
_STANDARD_DEVIATIONS = 3
# Rounding errors within a tensor are correlated, so they average out over no more elements than this.
_MAX_INDEPENDENT_ELEMENTS = 32
# A margin for tensors that a few elements dominate, where a ratio of two sums has heavy tails.
_FEW_ELEMENTS_MARGIN = 1.5
# Two runs round alike if they differ by at most this fraction of the noise, apart from a scaling.
_ROUND_ALIKE_FRACTION = 0.5
# Pure noise may rightly be doubled, or be zero. A copy of it is no accident if it is scaled by less than the first
# of these, and that scaling is the second times the rest of the error.
_MAX_SCALING_OF_NOISE = 0.25
_SCALING_OVER_REST = 4


@dataclass(frozen=True)
class Precision:
    """The limits for one number format, as fractions of a tensor's size."""

    # The format's unit roundoff: the least noise that is assumed.
    rounding: float
    # An error below this is never a fault.
    floor: float
    # A scaling is suspect from the first of these. One of the second is always caught, or the tensor is called noisy.
    suspect_scaling: float
    caught_scaling: float
    # Outputs further than this from float64's show that the model computes something else in float64.
    max_float64_distance: float
    # False when a model is compared with itself: there, its own randomness must not pass for rounding.
    trusts_noise: bool = True
    # True when only parts of the model are in half precision: a tensor that none of them reaches is judged as FULL.
    mixed: bool = False


FULL = Precision(rounding=2**-24, floor=1e-5, suspect_scaling=5e-4, caught_scaling=1e-3, max_float64_distance=1e-3)
HALF = Precision(rounding=2**-9, floor=2**-7, suspect_scaling=1e-2, caught_scaling=2e-2, max_float64_distance=0.2)


class Level(IntEnum):
    AGREES = 0
    # Beyond the limits, but an accident of rounding could explain it. `confirm` decides.
    SUSPECT = 1
    WRONG = 2


@dataclass(frozen=True)
class Measure:
    """The rule's result. `error`, `allowed` and `noise` are fractions of the tensor's size, or of its kind's."""

    level: Level
    reason: Reason | None = None
    details: Details | None = None
    error: float | None = None
    allowed: float | None = None
    noise: float | None = None
    # Whether a small error could hide in the noise.
    noisy: bool = False
    # Whether it is taken to be zero in exact arithmetic.
    is_all_noise: bool = False
    size: float | None = None
    # False if the reference holds only NaN, so that agreeing with it shows nothing.
    informative: bool = True
    is_tensor: bool = True
    # Set if the tensor is its peer times this, and little else is wrong.
    factor: float | None = None

    @property
    def ratio(self) -> float:
        """The error as a fraction of what is allowed."""
        return self.error / self.allowed if self.error and self.allowed else 0.0


def measure(sums: ErrorSums, precision: Precision | None, kind_size: float) -> Measure:
    """Apply the rule to a whole tensor's sums.

    `kind_size` is the size of the largest tensor of its kind. Without a `precision`, the tensor's dtype gives one.
    """
    if sums.reason:
        factor = 0.0 if sums.reason == Reason.MISSING_GRADIENT else None
        return Measure(Level.WRONG, sums.reason, sums.details, factor=factor)
    if sums.form == Form.OTHER:
        return Measure(Level.AGREES, is_tensor=False)
    if sums.form == Form.INTEGERS:
        return _measure_integers(sums)
    if nonfinite := sums.nonfinite_actual + sums.nonfinite_expected:
        reason = Reason.NONFINITE_ACTUAL if sums.nonfinite_actual else Reason.NONFINITE_EXPECTED
        return Measure(Level.WRONG, reason, Details(count=nonfinite, total=sums.elements))
    if sums.nonfinite_both and not sums.summed:
        return Measure(Level.AGREES, noisy=True, informative=False)
    precision = precision or (HALF if sums.is_half else FULL)
    whole = _measure_floats(sums, precision, kind_size)
    rest = _measure_without_huge(sums, precision) if whole.level == Level.AGREES else None
    return replace(whole, level=Level.SUSPECT, reason=Reason.VALUES, **rest) if rest else whole


def has_fill(sums: ErrorSums) -> bool:
    """Whether a few elements are so large that they cannot be results of the same arithmetic as the others."""
    return sums.without_huge is not None and sums.expected_squares - sums.without_huge.expected_squares > MASK_FILL**2


def _measure_without_huge(sums: ErrorSums, precision: Precision) -> dict[str, Any] | None:
    """The figures of the ordinary elements, if they are wrong by themselves. Huge ones would drown that."""
    rest = sums.without_huge
    # The small elements may be pure rounding, which only a measure of the noise can tell.
    if rest is None or not (sums.noise_squares or has_fill(sums)):
        return None
    size = rest.rms(rest.expected_squares) or 1.0
    noise, error = rest.rms(rest.noise_squares), rest.rms(min(rest.error_squares))
    allowed = max(_NOISE_MULTIPLE_WITHOUT_HUGE * noise, precision.suspect_scaling * size)
    return {"error": error / size, "allowed": allowed / size, "noise": noise / size} if error > allowed else None


def _measure_integers(sums: ErrorSums) -> Measure:
    differing = int(min(sums.error_squares))
    if not differing:
        return Measure(Level.AGREES)
    if differing <= NOISE_MULTIPLE * sums.noise_squares and differing < _MAX_FRACTION_OF_INTEGERS * sums.elements:
        return Measure(Level.AGREES, noisy=True)
    details = replace(sums.details or Details(), count=differing, total=sums.elements)
    return Measure(Level.SUSPECT, Reason.INTEGERS, details)


def _measure_floats(sums: ErrorSums, precision: Precision, kind_size: float) -> Measure:
    size = sums.rms(sums.expected_squares)
    noise = sums.rms(sums.noise_squares)
    error = sums.rms(min(sums.error_squares))
    if precision.mixed and 0 < noise < FULL.floor * size and not sums.is_half:
        precision = replace(FULL, trusts_noise=precision.trusts_noise)

    # A gradient that is zero in exact arithmetic has no size of its own, so the largest of its kind lends it one.
    is_all_noise = noise >= _ALL_NOISE_FRACTION * size
    scale = max(size, kind_size) if is_all_noise else size
    rounding = noise if precision.trusts_noise else min(noise, precision.floor * kind_size)
    allowed = max(NOISE_MULTIPLE * rounding, precision.floor * scale)

    general = _ScalingTest.against_noise(sums, precision, is_all_noise)
    sharper = _ScalingTest.against_first_peer(sums, precision, is_all_noise)
    test = sharper if sharper and sharper.is_suspect else general
    is_sensitive = any(each.catches(precision.caught_scaling) for each in (general, sharper) if each)
    unit = scale or 1.0
    agreeing = Measure(
        Level.AGREES,
        error=error / unit,
        allowed=allowed / unit,
        noise=noise / unit,
        noisy=bool(noise) if is_all_noise else not is_sensitive,
        is_all_noise=is_all_noise and bool(noise),
        size=size,
    )
    if not (error > allowed or test.is_suspect):
        return agreeing

    is_gross = error > max(_GROSS_FRACTION_OF_SIZE * scale, _GROSS_MULTIPLE_OF_ALLOWED * allowed)
    level = Level.WRONG if is_gross else Level.SUSPECT
    if not sums.actual_squares:
        return replace(agreeing, level=level, reason=Reason.ALL_ZERO, factor=0.0)
    if error <= allowed or abs(test.scaling) * scale > _SCALED_FRACTION_OF_ERROR * error:
        return replace(agreeing, level=level, reason=Reason.SCALED, factor=1 + test.scaling)
    return replace(agreeing, level=level, reason=Reason.VALUES)


@dataclass(frozen=True)
class _ScalingTest:
    """A test of whether the whole tensor is `1 + scaling` times its peer."""

    scaling: float
    limit: float
    # How far rounding could move a real scaling back towards zero.
    slack: float

    @classmethod
    def against_noise(cls, sums: ErrorSums, precision: Precision, is_all_noise: bool) -> "_ScalingTest":
        """The general test: a scaling must be larger than the noise could make it."""
        if is_all_noise:
            return cls(0.0, precision.suspect_scaling, math.inf)
        noise = math.sqrt(sums.noise_squares / sums.expected_squares)
        by_chance = _scaling_by_chance(sums, max(noise, precision.rounding))
        scaling = min(sums.error_dot_expected, key=abs) / sums.expected_squares
        scaling_of_noise = abs(sums.noise_dot_expected) / sums.expected_squares
        return cls(scaling, max(precision.suspect_scaling, by_chance), scaling_of_noise + by_chance)

    @classmethod
    def against_first_peer(cls, sums: ErrorSums, precision: Precision, is_all_noise: bool) -> "_ScalingTest | None":
        """The sharper test, for two runs that round alike and so differ by far less than the noise. Else None."""
        # In a single element, any error is a scaling.
        if not sums.expected_squares or not sums.noise_squares or _effective_elements(sums) < 2:
            return None
        scaling = sums.error_dot_expected[0] / sums.expected_squares
        rest = _apart_from_scaling(sums, sums.error_squares[0], sums.error_dot_expected[0])
        if is_all_noise:
            round_alike = _SCALING_OVER_REST * rest <= abs(scaling) < _MAX_SCALING_OF_NOISE
        else:
            # Where the noise is itself a scaling, as behind one ill-conditioned scalar, another scaling proves nothing.
            rest_of_noise = _apart_from_scaling(sums, sums.noise_squares, sums.noise_dot_expected)
            round_alike = rest <= _ROUND_ALIKE_FRACTION * rest_of_noise
        if sums.error_squares[0] and not round_alike:
            return None
        by_chance = _scaling_by_chance(sums, max(rest, precision.rounding))
        return cls(scaling, max(precision.suspect_scaling, by_chance), abs(scaling) + by_chance)

    @property
    def is_suspect(self) -> bool:
        return abs(self.scaling) > self.limit

    def catches(self, scaling: float) -> bool:
        return self.limit + self.slack <= scaling


def _apart_from_scaling(sums: ErrorSums, squares: float, dot_expected: float) -> float:
    """The part of a difference that is orthogonal to the expected tensor, as a fraction of that tensor's size."""
    scaling = dot_expected / sums.expected_squares
    return math.sqrt(max(squares / sums.expected_squares - scaling**2, 0))


def _effective_elements(sums: ErrorSums) -> float:
    """How many elements carry the tensor's size: all if they are equal, and 1 if one dwarfs the others."""
    return sums.expected_squares**2 / sums.expected_fourths if 0 < sums.expected_fourths < math.inf else 1.0


def _scaling_by_chance(sums: ErrorSums, noise: float) -> float:
    """The largest scaling that this much noise plausibly gives."""
    elements = _effective_elements(sums)
    averaged = 1 / math.sqrt(min(elements, _MAX_INDEPENDENT_ELEMENTS))
    return _STANDARD_DEVIATIONS * noise * (averaged + _FEW_ELEMENTS_MARGIN / elements)
