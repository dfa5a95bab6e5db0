"""The rule that tells a fault from rounding, for one tensor. docs/parity.md explains its constants."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from rankwise.parity.judge.moments import MISSING, Moments

NOISE_MULTIPLE = 4


@dataclass(frozen=True)
class Precision:
    rounding: float
    # An RMS error below this, relative to the tensor, is never a fault.
    floor: float
    # A scaling of the whole tensor is suspect from `bias`, and is sure to be caught from `promise`.
    bias: float
    promise: float
    # Outputs further than this from float64 show that float64 computes something else.
    unlike: float
    # False when a model is held against itself: there, its own unsteadiness must not pass for rounding.
    trusts_noise: bool = True
    # True when only parts of the model are in half precision: a tensor that none of them reaches is judged as FULL.
    in_parts: bool = False


FULL = Precision(rounding=2**-24, floor=1e-5, bias=5e-4, promise=1e-3, unlike=1e-3)
HALF = Precision(rounding=2**-9, floor=2**-7, bias=1e-2, promise=2e-2, unlike=0.2)


class Level(IntEnum):
    AGREES = 0
    SUSPECT = 1
    WRONG = 2


@dataclass(frozen=True)
class Measure:
    """`error`, `allowed` and `eager` are relative to the tensor's size, or to its kind's if it has none."""

    level: Level
    error: float | None = None
    allowed: float | None = None
    eager: float | None = None
    words: str = ""
    noisy: bool = False
    size: float | None = None
    # False if the reference holds only NaN, so that agreeing with it shows nothing.
    informative: bool = True
    is_tensor: bool = True
    # Set if the value is its peer times this, and little else is wrong.
    factor: float | None = None

    @property
    def ratio(self) -> float:
        return self.error / self.allowed if self.error and self.allowed else 0.0


def measure(moments: Moments, precision: Precision | None, kind_size: float) -> Measure:
    """`kind_size` is the RMS of the largest tensor of this kind. Without a `precision`, the tensor's dtype gives it."""
    if moments.fault:
        return Measure(Level.WRONG, words=moments.fault, factor=0.0 if moments.fault == MISSING else None)
    if moments.form == "other":
        return Measure(Level.AGREES, is_tensor=False)
    if moments.form == "whole numbers":
        return _measure_whole_numbers(moments)
    if odd := moments.odd_here + moments.odd_there:
        side, count = "here" if moments.odd_here else "in eager", moments.elements
        return Measure(Level.WRONG, words=f"has NaN or Inf only {side}, in {odd} of {count} elements")
    if moments.odd_alike and not moments.kept:
        return Measure(Level.AGREES, noisy=True, informative=False)
    return _measure_floats(moments, precision or (HALF if moments.is_half else FULL), kind_size)


def _measure_whole_numbers(moments: Moments) -> Measure:
    """Rounding can move an argmax, so these are judged by the fraction of elements that differ."""
    count, differing = max(moments.elements, 1), int(min(moments.error_squares))
    if differing <= NOISE_MULTIPLE * moments.noise_squares and (differing < count / 4 or not differing):
        return Measure(Level.AGREES, noisy=bool(differing))
    return Measure(Level.SUSPECT, words=f"differs in {differing} of {count} elements (such as {moments.example})")


def _measure_floats(m: Moments, precision: Precision, kind_size: float) -> Measure:
    size, noise = m.rms(m.like_squares), m.rms(m.noise_squares)
    if precision.in_parts and 0 < noise < FULL.floor * size and not m.is_half:
        precision = replace(FULL, trusts_noise=precision.trusts_noise)

    # A gradient that is zero in exact arithmetic is all noise; its neighbours give it a scale.
    vanishes = noise >= size / 2
    scale = max(size, kind_size) if vanishes else size
    rounding = noise if precision.trusts_noise else min(noise, precision.floor * kind_size)
    allowed = max(NOISE_MULTIPLE * rounding, precision.floor * scale)
    error = m.rms(min(m.error_squares))
    scaling = _Scaling.within_noise(m, precision, vanishes)
    sharper = _Scaling.beside_first_peer(m, precision, vanishes)
    noisy = bool(noise) if vanishes else not any(s.proves(precision.promise) for s in (scaling, sharper) if s)
    if sharper and sharper.is_suspect:
        scaling = sharper

    level, words, factor = Level.AGREES, "", None
    if error > allowed or scaling.is_suspect:
        level = Level.WRONG if error > max(0.1 * scale, 100 * allowed) else Level.SUSPECT
        if not m.value_squares:
            words, factor = "is all zero, but not in eager", 0.0
        elif error <= allowed or abs(scaling.bias) * scale > 0.9 * error:
            factor = 1 + scaling.bias
            words = f"is scaled by {factor:.4g}"
    unit = scale or 1.0
    return Measure(level, error / unit, allowed / unit, noise / unit, words, noisy, size, factor=factor)


@dataclass(frozen=True)
class _Scaling:
    """A test of whether the whole tensor is scaled: it is `1 + bias` times its peer."""

    bias: float
    limit: float
    # How far rounding could move a real scaling back towards 1.
    slack: float

    @classmethod
    def within_noise(cls, m: Moments, precision: Precision, vanishes: bool) -> "_Scaling":
        if vanishes:
            return cls(0.0, precision.bias, math.inf)
        spread = _bias_spread(m, max(math.sqrt(m.noise_squares / m.like_squares), precision.rounding))
        bias = min(m.error_along_like, key=abs) / m.like_squares
        return cls(bias, max(precision.bias, 3 * spread), abs(m.noise_along_like) / m.like_squares + 3 * spread)

    @classmethod
    def beside_first_peer(cls, m: Moments, precision: Precision, vanishes: bool) -> "_Scaling | None":
        """Two runs that round alike differ by far less than the noise, so a small scaling between them stands out."""
        if not m.like_squares or not m.noise_squares or _effective_elements(m) < 2:
            return None
        bias, noise = m.error_along_like[0] / m.like_squares, math.sqrt(m.noise_squares / m.like_squares)
        rest = math.sqrt(max(m.error_squares[0] / m.like_squares - bias**2, 0))
        # Where the noise is itself a scaling, as behind one ill-conditioned scalar, another scaling proves nothing.
        noise_across = math.sqrt(max(noise**2 - (m.noise_along_like / m.like_squares) ** 2, 0))
        # Pure noise may rightly be doubled, or be zero. Only a slightly scaled copy of it is no accident.
        round_alike = 4 * rest <= abs(bias) < 0.25 if vanishes else rest <= noise_across / 2
        if m.error_squares[0] and not round_alike:
            return None
        spread = _bias_spread(m, max(rest, precision.rounding))
        return cls(bias, max(precision.bias, 3 * spread), abs(bias) + 3 * spread)

    @property
    def is_suspect(self) -> bool:
        return abs(self.bias) > self.limit

    def proves(self, promise: float) -> bool:
        return self.limit + self.slack <= promise


def _effective_elements(m: Moments) -> float:
    return m.like_squares**2 / m.like_fourths if 0 < m.like_fourths < math.inf else 1.0


def _bias_spread(m: Moments, noise: float) -> float:
    """How far noise alone moves the bias. Errors are correlated, so many elements help only up to a point."""
    effective = _effective_elements(m)
    return noise * (1 / math.sqrt(min(effective, 32)) + 1.5 / effective)
