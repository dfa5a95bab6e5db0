"""The rule that tells a fault from rounding, for one tensor. docs/parity.md explains its constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch

NOISE_MULTIPLE = 4
_SENTINEL = -9e3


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

    @property
    def ratio(self) -> float:
        return self.error / self.allowed if self.error and self.allowed else 0.0


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1).double()


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(max(values.numel(), 1))


def size_of(tensor: object) -> float:
    """The RMS of a floating-point tensor's ordinary values."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        return 0.0
    values = _flat(tensor)
    return _rms(values[values.isfinite() & (values > _SENTINEL)])


def _describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else str(value)


def measure(
    value: object,
    peers: Sequence[object],
    eager: object,
    exact: object,
    precision: Precision,
    kind_size: Callable[[], float],
    is_gradient: bool,
) -> Measure:
    """Hold `value` against its `peers`, the first of which is its nearest in kind.

    `eager` and `exact` are the reference in the working dtype and in float64: their distance is what rounding does.
    """
    like = peers[0]
    if not isinstance(value, torch.Tensor) or not isinstance(like, torch.Tensor):
        return _measure_other(value, like, is_gradient)
    if value.shape != like.shape:
        return Measure(Level.WRONG, words=f"has {_describe(value)}, not {tuple(like.shape)}")
    if value.dtype != like.dtype and not is_gradient:
        return Measure(Level.WRONG, words=f"has dtype {value.dtype}, not {like.dtype}")
    usable = [peer for peer in peers if isinstance(peer, torch.Tensor) and peer.shape == value.shape]
    if not (isinstance(eager, torch.Tensor) and isinstance(exact, torch.Tensor) and eager.shape == exact.shape):
        eager = exact = like
    if not (value.is_floating_point() or value.is_complex()):
        return _measure_whole_numbers(value, usable, eager, exact)
    return _measure_floats(value, usable, eager, exact, precision, kind_size, is_gradient)


def _measure_other(value: object, like: object, is_gradient: bool) -> Measure:
    if not isinstance(value, torch.Tensor) and not isinstance(like, torch.Tensor) and value == like:
        return Measure(Level.AGREES, is_tensor=False)
    if is_gradient and value is None:
        return Measure(Level.WRONG, words="is missing (None), but eager has a gradient")
    if is_gradient and like is None and isinstance(value, torch.Tensor):
        return Measure(Level.WRONG, words=f"is {'a tensor' if value.any() else 'all zero'}, but None in eager")
    return Measure(Level.WRONG, words=f"is {_describe(value)}, but {_describe(like)} in eager")


def _measure_whole_numbers(
    value: torch.Tensor, peers: list[torch.Tensor], eager: torch.Tensor, exact: torch.Tensor
) -> Measure:
    """Rounding can move an argmax, so these are judged by the fraction of elements that differ."""
    count = max(value.numel(), 1)
    differing = min(int((value != peer).sum()) for peer in peers)
    if differing <= NOISE_MULTIPLE * int((eager != exact).sum()) and (differing < count / 4 or not differing):
        return Measure(Level.AGREES, noisy=bool(differing))
    first = int((value != peers[0]).reshape(-1).nonzero()[0])
    example = f"{value.reshape(-1)[first].item()}, not {peers[0].reshape(-1)[first].item()}"
    return Measure(Level.SUSPECT, words=f"differs in {differing} of {count} elements (such as {example})")


def _measure_floats(
    value: torch.Tensor,
    peers: list[torch.Tensor],
    eager: torch.Tensor,
    exact: torch.Tensor,
    precision: Precision,
    kind_size: Callable[[], float],
    is_gradient: bool,
) -> Measure:
    seen, like = _flat(value), _flat(peers[0])
    kept: torch.Tensor | slice = slice(None)
    if not (math.isfinite(seen.sum()) and math.isfinite(like.sum())):
        same = (seen == like) | (seen.isnan() & like.isnan())
        kept = seen.isfinite() & like.isfinite()
        if odd := int((~kept & ~same).sum()):
            side = "here" if (~seen.isfinite() & ~same).any() else "in eager"
            return Measure(Level.WRONG, words=f"has NaN or Inf only {side}, in {odd} of {seen.numel()} elements")
        if not kept.any():
            return Measure(Level.AGREES, noisy=True, informative=False)
    if not is_gradient and like.numel() and (like <= _SENTINEL).any():
        # A mask's huge fill value would drown every other element.
        filled = (like <= _SENTINEL) & ((seen - like).abs() <= precision.floor * like.abs())
        kept = ~filled if isinstance(kept, slice) else kept & ~filled
    seen, like = seen[kept], like[kept]
    working, truth = _flat(eager), _flat(exact)
    if working.numel() == _flat_count(value):
        working, truth = working[kept], truth[kept]
    if not math.isfinite(noise := _rms(working - truth)):
        finite = working.isfinite() & truth.isfinite()
        noise = _rms(working[finite] - truth[finite])
    size = _rms(like)
    if precision.in_parts and 0 < noise < FULL.floor * size and not _is_half(value):
        precision = replace(FULL, trusts_noise=precision.trusts_noise)

    # A gradient that is zero in exact arithmetic is all noise; its neighbours give it a scale.
    vanishes = noise >= size / 2
    scale = max(size, kind_size()) if vanishes else size
    rounding = noise if precision.trusts_noise else min(noise, precision.floor * kind_size())
    allowed = max(NOISE_MULTIPLE * rounding, precision.floor * scale)
    error, bias = math.inf, math.inf
    spread = 0.0 if vanishes else _bias_spread(like, max(noise / size, precision.rounding))
    bias_limit = max(precision.bias, 3 * spread)
    for peer in peers:
        difference = seen - (like if peer is peers[0] else _flat(peer)[kept])
        error = min(error, _rms(difference))
        bias = min(bias, 0.0 if vanishes else float(difference @ like / (like @ like)), key=abs)
        if error <= allowed and abs(bias) <= bias_limit:
            break

    level, words = Level.AGREES, ""
    if error > allowed or abs(bias) > bias_limit:
        level = Level.WRONG if error > max(0.1 * scale, 100 * allowed) else Level.SUSPECT
        if not seen.any():
            words = "is all zero, but not in eager"
        elif error <= allowed or abs(bias) * scale > 0.9 * error:
            words = f"is scaled by {1 + bias:.4g}"
    own_bias = 0.0 if vanishes or working.shape != like.shape else abs(float((working - truth) @ like / (like @ like)))
    noisy = bool(noise) if vanishes else not bias_limit + own_bias + 3 * spread <= precision.promise
    unit = scale or 1.0
    return Measure(level, error / unit, allowed / unit, noise / unit, words, noisy, size)


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 2


def _flat_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _bias_spread(values: torch.Tensor, noise: float) -> float:
    """How far noise alone moves the bias. Errors are correlated, so many elements help only up to a point."""
    squares = (values / values.abs().max()).square_()
    effective = float(squares.sum() ** 2 / (squares @ squares))
    return noise * (1 / math.sqrt(min(effective, 32)) + 1.5 / effective)
