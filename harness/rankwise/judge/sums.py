"""The sums over a shard's elements that the rule needs. They add up, so ranks exchange numbers and not tensors."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from rankwise.judge.shard import Misshapen, Shard, chunks
from rankwise.records.findings import Details, Reason

# Matching elements at or below this are taken for a mask's fill, such as -1e4, which would drown all others.
MASK_FILL = -9e3
# An element is huge from so many times the typical one, which is taken from a sample. A smaller one hides no error of
# a percent in the others.
_HUGE_MULTIPLE, _SAMPLE = 1000, 256
# So many elements are summed at a time, which keeps them in the processor's cache, and float32 sums accurate.
_CHUNK = 1 << 17
# A float32 sum of fourth powers below this has lost digits to underflow.
_SMALLEST_FLOAT32_SUM = 1e-30
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_FIT_IN_FLOAT32 = (torch.float32, *_HALF_DTYPES)


class Form(Enum):
    FLOATS = auto()
    INTEGERS = auto()
    # No tensor, or one that cannot be compared element by element.
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class ErrorSums:
    """Sums over the elements of an actual tensor, of its peers, and of the two references.

    `expected` is the first peer, and `noise` is the distance between the references. For integers, a sum of squares is
    a count of the elements that differ.
    """

    form: Form
    # Set if the tensor is wrong whatever its values: in its shape or dtype, or since one side has no tensor.
    reason: Reason | None = None
    # Of that reason. For integers, the first pair of elements that differ.
    details: Details | None = None
    is_half: bool = False
    elements: int = 0
    # How many real numbers entered the sums below: all but NaN, Inf and a mask's fill.
    summed: int = 0
    nonfinite_actual: int = 0
    nonfinite_expected: int = 0
    nonfinite_both: int = 0
    actual_squares: float = 0.0
    expected_squares: float = 0.0
    expected_fourths: float = 0.0
    noise_squares: float = 0.0
    noise_dot_expected: float = 0.0
    # One for each peer: the error is the actual tensor less that peer.
    error_squares: tuple[float, ...] = ()
    error_dot_expected: tuple[float, ...] = ()
    # The same sums without the elements that dwarf the typical one, if there are such.
    without_huge: "ErrorSums | None" = None

    @classmethod
    def of_equal(cls, elements: int, squares: float = 0.0) -> "ErrorSums":
        """The sums of a finite shard that is known to equal its only peer, so that it need not be read."""
        zero = (0.0,)
        return cls(
            Form.FLOATS,
            elements=elements,
            summed=elements,
            actual_squares=squares,
            expected_squares=squares,
            error_squares=zero,
            error_dot_expected=zero,
        )

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        if self.reason or other.reason:
            return self if self.reason else other
        if self.form != other.form:
            return self if self.elements else other
        return ErrorSums(
            self.form,
            None,
            self.details or other.details,
            self.is_half,
            self.elements + other.elements,
            self.summed + other.summed,
            self.nonfinite_actual + other.nonfinite_actual,
            self.nonfinite_expected + other.nonfinite_expected,
            self.nonfinite_both + other.nonfinite_both,
            self.actual_squares + other.actual_squares,
            self.expected_squares + other.expected_squares,
            self.expected_fourths + other.expected_fourths,
            self.noise_squares + other.noise_squares,
            self.noise_dot_expected + other.noise_dot_expected,
            tuple(map(operator.add, self.error_squares, other.error_squares)),
            tuple(map(operator.add, self.error_dot_expected, other.error_dot_expected)),
            (self.without_huge or self) + (other.without_huge or other)
            if self.without_huge or other.without_huge
            else None,
        )

    def without_scaling(self, scaling: float) -> "ErrorSums":
        """The sums after `scaling` times the expected tensor is taken from the actual one."""
        if self.form != Form.FLOATS:
            return self
        pairs = zip(self.error_squares, self.error_dot_expected, strict=True)
        squares = [square - 2 * scaling * dot + scaling**2 * self.expected_squares for square, dot in pairs]
        return replace(
            self,
            error_squares=tuple(max(square, 0.0) for square in squares),
            error_dot_expected=tuple(dot - scaling * self.expected_squares for dot in self.error_dot_expected),
            without_huge=self.without_huge and self.without_huge.without_scaling(scaling),
        )

    def rms(self, squares: float) -> float:
        return math.sqrt(squares / max(self.summed, 1))


def error_sums(shard: Shard, peers: Sequence[Shard], working: Shard, exact: Shard, fill_tolerance: float) -> ErrorSums:
    """The sums of a shard. All arguments are the same part of their tensors.

    The shard may agree with any of its `peers`, of which the most similar run comes first. A mask's fill is left out
    where it is within `fill_tolerance` of that peer's.
    """
    actual, expected = shard.values, peers[0].values
    is_gradient = shard.key.kind.is_gradient
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return _of_other_values(shard, peers[0])
    if shard.shape != peers[0].shape:
        return ErrorSums(Form.OTHER, Reason.SHAPE, Details(shard.shape, peers[0].shape))
    if actual.dtype != expected.dtype and not is_gradient:
        return ErrorSums(Form.OTHER, Reason.DTYPE, Details(str(actual.dtype), str(expected.dtype)))

    def comparable(other: Shard) -> torch.Tensor | None:
        return other.values if isinstance(other.values, torch.Tensor) and other.shape == shard.shape else None

    references = [tensor for tensor in map(comparable, (working, exact)) if tensor is not None]
    if len(references) < 2:
        references = [expected, expected]
    peer_tensors = [expected if tensor is None else tensor for tensor in map(comparable, peers)]
    tensors = [actual, *references, *peer_tensors]
    if actual.is_floating_point() or actual.is_complex():
        sums = _of_floats(tensors, 0.0 if is_gradient else fill_tolerance)
    else:
        sums = _of_integers(*(tensor.cpu() for tensor in tensors))
    return replace(sums, elements=actual.numel(), is_half=actual.dtype in _HALF_DTYPES)


def _of_other_values(actual: Shard, expected: Shard) -> ErrorSums:
    """Compare two values of which at least one is no tensor."""

    def summary(shard: Shard) -> object:
        return shard.shape if isinstance(shard.values, torch.Tensor) else shard.values

    if summary(actual) == summary(expected):
        return ErrorSums(Form.OTHER)
    if isinstance(actual.values, Misshapen):
        return ErrorSums(Form.OTHER, Reason.LOCAL_SHAPE, Details(actual.values.shape, actual.values.expected))
    is_gradient = actual.key.kind.is_gradient
    if is_gradient and actual.values is None:
        return ErrorSums(Form.OTHER, Reason.MISSING_GRADIENT)
    if is_gradient and expected.values is None and isinstance(actual.values, torch.Tensor):
        reason = Reason.UNEXPECTED_GRADIENT if actual.values.any() else Reason.UNEXPECTED_ZERO_GRADIENT
        return ErrorSums(Form.OTHER, reason)
    return ErrorSums(Form.OTHER, Reason.OTHER_VALUE, Details(summary(actual), summary(expected)))


def _of_integers(actual: torch.Tensor, working: torch.Tensor, exact: torch.Tensor, *peers: torch.Tensor) -> ErrorSums:
    differs = actual != peers[0]
    return ErrorSums(
        Form.INTEGERS,
        details=Details(actual[differs][0].item(), peers[0][differs][0].item()) if differs.any() else None,
        summed=actual.numel(),
        noise_squares=float((working != exact).sum()),
        error_squares=tuple(float((actual != peer).sum()) for peer in peers),
    )


def _of_floats(tensors: list[torch.Tensor], fill_tolerance: float) -> ErrorSums:
    """`tensors` are the actual one, the two references, and the peers. One tensor may play several parts."""
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.to(torch.complex128).resolve_conj()) for tensor in tensors]
    distinct = {id(tensor): tensor.detach().cpu() for tensor in tensors}
    try_float32 = tensors[0].numel() > _CHUNK and all(tensor.dtype in _FIT_IN_FLOAT32 for tensor in tensors)
    parts = []
    for index in chunks(tensors[0].shape, _CHUNK):
        flat = {identity: tensor[index].reshape(-1) for identity, tensor in distinct.items()}
        if try_float32:
            flat = {identity: tensor.float() for identity, tensor in flat.items()}
        chunk = [flat[id(tensor)] for tensor in tensors]
        quick = _float32_sums(chunk, fill_tolerance) if try_float32 else None
        sums = quick or _float64_sums(chunk, fill_tolerance)
        if (limit := _limit_of_huge(chunk[3])) is not None:
            is_ordinary = chunk[3].abs() <= limit
            sums = replace(sums, without_huge=_float64_sums([each[is_ordinary] for each in chunk], 0.0))
        parts.append(sums)
    return sum(parts[1:], parts[0])


def _limit_of_huge(expected: torch.Tensor) -> float | None:
    """The magnitude above which elements dwarf the typical one, if any do. A fill counts once, however common it is."""
    sample = expected[:: len(expected) // _SAMPLE | 1].abs().double().nan_to_num(0, 0)
    magnitudes = sample[sample > 0].unique()
    if not len(expected) or not (largest := float(expected.abs().nan_to_num(0, 0).max())):
        return None
    typical = float(magnitudes.median()) if len(magnitudes) else largest
    # With nothing but zeros beside it, only its size tells a fill.
    limit = -MASK_FILL if len(magnitudes) <= 1 and typical > -MASK_FILL else _HUGE_MULTIPLE * typical
    return limit if largest > limit else None


def _sums(actual: torch.Tensor, working: torch.Tensor, exact: torch.Tensor, *peers: torch.Tensor) -> ErrorSums:
    expected = peers[0]
    noise = working - exact
    errors = [actual - peer for peer in peers]
    squares = expected * expected
    return ErrorSums(
        Form.FLOATS,
        summed=len(actual),
        actual_squares=float(actual @ actual),
        expected_squares=float(expected @ expected),
        expected_fourths=float(squares @ squares),
        noise_squares=float(noise @ noise),
        noise_dot_expected=float(noise @ expected),
        error_squares=tuple(float(error @ error) for error in errors),
        error_dot_expected=tuple(float(error @ expected) for error in errors),
    )


def _float32_sums(chunk: list[torch.Tensor], fill_tolerance: float) -> ErrorSums | None:
    """The quick way. None if it meets a mask's fill, a NaN, an overflow or an underflow."""
    expected = chunk[3]
    if fill_tolerance and expected.min() <= MASK_FILL:
        return None
    sums = _sums(*chunk)
    total = sums.actual_squares + sums.expected_fourths + sums.noise_squares + sum(sums.error_squares)
    return sums if math.isfinite(total) and sums.expected_fourths > _SMALLEST_FLOAT32_SUM else None


def _float64_sums(chunk: list[torch.Tensor], fill_tolerance: float) -> ErrorSums:
    """The careful way. It leaves out a mask's fill, and what is NaN or Inf in the actual or the expected tensor."""
    rows = torch.stack([tensor.double() for tensor in chunk])
    nonfinite_actual = nonfinite_expected = nonfinite_both = 0
    if not math.isfinite(rows.sum()):
        actual, expected = rows[0], rows[3]
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        finite = actual.isfinite() & expected.isfinite()
        nonfinite_actual = int((~actual.isfinite() & ~same).sum())
        nonfinite_expected = int((actual.isfinite() & ~expected.isfinite()).sum())
        nonfinite_both = int((~finite & same).sum())
        rows = rows[:, finite]
        # An overflow in a reference says nothing about rounding, and one in another peer is no agreement.
        references, expected, other_peers = rows[1:3], rows[3], rows[4:]
        references[:, ~references.isfinite().all(0)] = 0
        other_peers.copy_(torch.where(other_peers.isfinite(), other_peers, expected))
    actual, expected = rows[0], rows[3]
    if fill_tolerance and (is_fill := expected <= MASK_FILL).any():
        matches = (actual - expected).abs() <= fill_tolerance * expected.abs()
        rows = rows[:, ~(is_fill & matches)]
    return replace(
        _sums(*rows),
        nonfinite_actual=nonfinite_actual,
        nonfinite_expected=nonfinite_expected,
        nonfinite_both=nonfinite_both,
    )
