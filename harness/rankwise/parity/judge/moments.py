"""The few sums over a piece that the rule needs. They add up, so ranks exchange numbers and not tensors."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rankwise.parity.judge.piece import Piece

# Matching elements below this are a mask's fill value, which would drown all others.
SENTINEL = -9e3
MISSING = "is missing (None), but eager has a gradient"
# So many elements are summed at a time, which keeps them in the processor's cache, and float32 sums accurate.
_CHUNK = 1 << 17


@dataclass(frozen=True, slots=True)
class Moments:
    """Sums over the elements of a value, its peers, and the reference in the working dtype and in float64.

    `like` is the first peer, and `noise` is the distance between the two references. For whole numbers, each sum of
    squares is a count of the elements that differ.
    """

    form: Literal["floats", "whole numbers", "other"]
    # What is wrong beyond any measure: the shape, the dtype, or that there is no tensor.
    fault: str = ""
    example: str = ""
    is_half: bool = False
    elements: int = 0
    # How many real numbers entered the sums below: not NaN, Inf or a mask's fill.
    kept: int = 0
    # How many are NaN or Inf in the value alone, in `like` alone, and alike in both.
    odd_here: int = 0
    odd_there: int = 0
    odd_alike: int = 0
    value_squares: float = 0.0
    like_squares: float = 0.0
    like_fourths: float = 0.0
    noise_squares: float = 0.0
    noise_along_like: float = 0.0
    # Of the value's distance from each peer.
    error_squares: tuple[float, ...] = ()
    error_along_like: tuple[float, ...] = ()

    def __add__(self, other: "Moments") -> "Moments":
        if self.fault or other.fault or self.form != other.form:
            return self if self.fault or (not other.fault and self.elements) else other
        return Moments(
            self.form,
            "",
            self.example or other.example,
            self.is_half,
            self.elements + other.elements,
            self.kept + other.kept,
            self.odd_here + other.odd_here,
            self.odd_there + other.odd_there,
            self.odd_alike + other.odd_alike,
            self.value_squares + other.value_squares,
            self.like_squares + other.like_squares,
            self.like_fourths + other.like_fourths,
            self.noise_squares + other.noise_squares,
            self.noise_along_like + other.noise_along_like,
            tuple(map(operator.add, self.error_squares, other.error_squares)),
            tuple(map(operator.add, self.error_along_like, other.error_along_like)),
        )

    def less_scaling(self, bias: float) -> "Moments":
        """As if `bias` times `like` had been taken from the value."""
        if self.form != "floats":
            return self
        pairs = list(zip(self.error_squares, self.error_along_like, strict=True))
        squares = tuple(max(square - 2 * bias * along + bias**2 * self.like_squares, 0.0) for square, along in pairs)
        along_like = tuple(along - bias * self.like_squares for _, along in pairs)
        return replace(self, error_squares=squares, error_along_like=along_like)

    def rms(self, squares: float) -> float:
        return math.sqrt(squares / max(self.kept, 1))


def moments_of(value: Piece, peers: Sequence[Piece], working: Piece, exact: Piece, fill_tolerance: float) -> Moments:
    """`peers` are what the value may agree with, the nearest in kind first. All are the same part of their tensors.

    A mask's fill is left out where it is within `fill_tolerance` of the first peer's.
    """
    seen, like = value.values, peers[0].values
    if not isinstance(seen, torch.Tensor) or not isinstance(like, torch.Tensor):
        return Moments("other", _other_fault(value, peers[0]))
    if value.shape != peers[0].shape:
        return Moments("other", f"has shape {value.shape}, not {peers[0].shape}")
    if seen.dtype != like.dtype and not value.key.is_gradient:
        return Moments("other", f"has dtype {seen.dtype}, not {like.dtype}")

    def fitting(piece: Piece) -> torch.Tensor | None:
        return piece.values if isinstance(piece.values, torch.Tensor) and piece.shape == value.shape else None

    references = [tensor for piece in (working, exact) if (tensor := fitting(piece)) is not None]
    others = [like if (tensor := fitting(peer)) is None else tensor for peer in peers]
    tensors = [seen, *(references if len(references) == 2 else (like, like)), *others]
    if seen.is_floating_point() or seen.is_complex():
        moments = _of_floats(tensors, 0.0 if value.key.is_gradient else fill_tolerance)
    else:
        moments = _of_whole_numbers(*(tensor.cpu() for tensor in tensors))
    return replace(moments, elements=seen.numel(), is_half=_is_half(seen))


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _other_fault(value: Piece, like: Piece) -> str:
    def describe(piece: Piece) -> str:
        return f"shape {piece.shape}" if isinstance(piece.values, torch.Tensor) else str(piece.values)

    if describe(value) == describe(like):
        return ""
    if value.key.is_gradient and value.values is None:
        return MISSING
    if value.key.is_gradient and like.values is None and isinstance(value.values, torch.Tensor):
        return f"is {'a tensor' if value.values.any() else 'all zero'}, but None in eager"
    return f"is {describe(value)}, but {describe(like)} in eager"


def _of_whole_numbers(seen: torch.Tensor, working: torch.Tensor, exact: torch.Tensor, *peers: torch.Tensor) -> Moments:
    differs = seen != peers[0]
    example = f"{seen[differs][0].item()}, not {peers[0][differs][0].item()}" if differs.any() else ""
    errors = tuple(float((seen != peer).sum()) for peer in peers)
    noise = float((working != exact).sum())
    return Moments("whole numbers", example=example, kept=seen.numel(), noise_squares=noise, error_squares=errors)


def chunks(shape: Sequence[int], limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a tensor into runs of at most `limit` elements, in order."""
    row = math.prod(shape[1:])
    if math.prod(shape) <= limit:
        yield ()
    elif row <= limit:
        yield from ((slice(start, start + limit // row),) for start in range(0, shape[0], limit // row))
    else:
        yield from ((index, *rest) for index in range(shape[0]) for rest in chunks(shape[1:], limit))


def _of_floats(tensors: list[torch.Tensor], fill_tolerance: float) -> Moments:
    """`tensors` are the value, the two references, and the peers."""
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.to(torch.complex128).resolve_conj()) for tensor in tensors]
    distinct = {id(tensor): tensor.detach().cpu() for tensor in tensors}
    is_large = tensors[0].numel() > _CHUNK
    parts = []
    for index in chunks(tensors[0].shape, _CHUNK):
        flat = {identity: tensor[index].reshape(-1) for identity, tensor in distinct.items()}
        chunk = [flat[id(tensor)] for tensor in tensors]
        in_float32 = is_large and all(each.dtype == torch.float32 for each in chunk)
        quick = _sums(*chunk) if in_float32 and not (fill_tolerance and chunk[3].min() <= SENTINEL) else None
        parts.append(quick if quick and _fits_float32(quick) else _careful_sums(chunk, fill_tolerance))
    return sum(parts[1:], parts[0])


def _sums(seen: torch.Tensor, working: torch.Tensor, exact: torch.Tensor, *peers: torch.Tensor) -> Moments:
    like, noise, errors = peers[0], working - exact, [seen - peer for peer in peers]
    squares = like * like
    return Moments(
        "floats",
        kept=len(seen),
        value_squares=float(seen @ seen),
        like_squares=float(like @ like),
        like_fourths=float(squares @ squares),
        noise_squares=float(noise @ noise),
        noise_along_like=float(noise @ like),
        error_squares=tuple(float(error @ error) for error in errors),
        error_along_like=tuple(float(error @ like) for error in errors),
    )


def _fits_float32(m: Moments) -> bool:
    """Whether no sum has overflowed, met a NaN, or lost its fourth powers to underflow."""
    sums = (m.value_squares, m.like_fourths, m.noise_squares, *m.error_squares)
    return math.isfinite(sum(sums)) and m.like_fourths > 1e-30


def _careful_sums(chunk: list[torch.Tensor], fill_tolerance: float) -> Moments:
    """In float64, without the elements that are NaN or Inf in the value or in `like`, or that are a mask's fill."""
    block = torch.stack([tensor.double() for tensor in chunk])
    odd_here = odd_there = odd_alike = 0
    if not math.isfinite(block.sum()):
        seen, like = block[0], block[3]
        same, finite = (seen == like) | (seen.isnan() & like.isnan()), seen.isfinite() & like.isfinite()
        odd_here = int((~seen.isfinite() & ~same).sum())
        odd_there = int((seen.isfinite() & ~like.isfinite()).sum())
        odd_alike = int((~finite & same).sum())
        block = block[:, finite]
        # An overflow in a reference says nothing about rounding, and one in another peer is no agreement.
        block[1:3, ~block[1:3].isfinite().all(0)] = 0
        block[4:] = torch.where(block[4:].isfinite(), block[4:], block[3])
    if fill_tolerance and (is_low := block[3] <= SENTINEL).any():
        block = block[:, ~(is_low & ((block[0] - block[3]).abs() <= fill_tolerance * block[3].abs()))]
    return replace(_sums(*block), odd_here=odd_here, odd_there=odd_there, odd_alike=odd_alike)
