"""Nudge numbers, so that rounding falls differently.

A nudge depends on the value alone. So every replica, every sharding and every dtype of a tensor gets the same one.
Multiples of 1/8, such as a mask's 1 or a bound of 0.5, stay: they are meant exactly, and a fault may depend on that.
In full precision, so do short decimals, such as a threshold of 0.1.
"""

from collections.abc import Callable

import torch

from rankwise.judge.shard import chunks

# The most that a round of confirmation shrinks a value: enough to change several of its last bits.
_SHRINK = 2**-10
_SHRINK_IN_LOW_PRECISION = 2**-5
_ROUND_DENOMINATOR = 8
_SHORT_DECIMAL, _MAX_SHORT_DECIMAL = 1000, 100
# Well above what a long float64 computation rounds away, and well below the rule's floor.
_LEAST_TIE_BREAK = 1e-11
# So many elements stay in the processor's cache, and torch starts no threads for them.
_CHUNK = 1 << 15
# Odd numbers with well-mixed bits, for the hash.
_SEED_MULTIPLIER = 0x1E3779B1
_HASH_MULTIPLIER = 0x2C1B3C6D
_ALL_BUT_THE_SIGN = 0x7FFFFFFF


def nudged(tensor: torch.Tensor, round_number: int, low_precision: bool) -> torch.Tensor:
    """The tensor for a round of confirmation: each value shrunk by up to 0.1%, or by up to 3% in low precision."""
    # The result is exact in this dtype, so runs in a wider one still start from the same numbers.
    narrow = torch.bfloat16 if low_precision else torch.float32
    most = _SHRINK_IN_LOW_PRECISION if low_precision else _SHRINK

    def shrink(chunk: torch.Tensor) -> torch.Tensor:
        values = chunk.to(narrow).float()
        movable = _is_movable(values)
        if not low_precision:  # There nearly every value is the nearest to some short decimal.
            movable.mul_(_is_no_short_decimal(values))
        fraction = _hashed(values, round_number).add_(0.5).mul_(movable)
        moved = fraction.mul_(-most).add_(1).mul_(values).to(narrow)
        return moved if chunk.dtype == narrow else torch.where(movable.bool(), moved.to(chunk.dtype), chunk)

    return _by_chunks(shrink, tensor)


def moved_by_rounding(tensor: torch.Tensor, low_precision: bool) -> torch.Tensor:
    """The tensor for a run that measures the noise: each value moved by about one rounding error, up or down."""

    def move(chunk: torch.Tensor) -> torch.Tensor:
        last_place = torch.finfo(torch.bfloat16 if low_precision else chunk.dtype).eps
        values = chunk if chunk.dtype == torch.float64 else chunk.float()
        fraction = _hashed(values.float(), 1).mul_(2 * last_place)
        change = _is_movable(values).mul_(fraction).mul_(values)
        return change.nan_to_num_(0.0, 0.0, 0.0).add_(values)

    return _by_chunks(move, tensor)


def with_ties_broken(tensor: torch.Tensor, direction: int, seed: int) -> torch.Tensor:
    """Each element moved by about a rounding error of its own, for one whole tensor on the CPU.

    Unlike the other nudges, this parts equal values. The directions 1 and -1 do so in opposite ways; 0 moves nothing.
    """
    if not direction or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    most = max(_LEAST_TIE_BREAK, 2 * torch.finfo(tensor.dtype).eps)
    uniform = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (tensor * (1 + direction * (2 * uniform - 1) * most)).to(tensor.dtype)


def _by_chunks(change: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """A changed copy of a floating-point tensor. It is made on the CPU, so that all devices get the same numbers."""
    if not tensor.is_floating_point():
        return tensor
    source = tensor.detach().cpu()
    result = torch.empty_like(source)
    for index in chunks(source.shape, _CHUNK):
        result[index].copy_(change(source[index]))
    return result.to(tensor.device)


def _hashed(values: torch.Tensor, seed: int) -> torch.Tensor:
    """A number between -0.5 and 0.5 for each float32 value, whatever its sign. The products wrap around."""
    bits = values.view(torch.int32) & _ALL_BUT_THE_SIGN
    bits ^= seed * _SEED_MULTIPLIER & _ALL_BUT_THE_SIGN
    for _ in range(2):
        bits ^= bits >> 15
        bits *= _HASH_MULTIPLIER
    return bits.float().mul_(2**-32)


def _is_movable(values: torch.Tensor) -> torch.Tensor:
    """0.0 for a round number, and 1.0 for any other. Floats are several times quicker here than booleans."""
    return values.frac().mul_(_ROUND_DENOMINATOR).frac_().ne_(0)


def _is_no_short_decimal(values: torch.Tensor) -> torch.Tensor:
    """As `_is_movable`. Among large values, float32 has few others."""
    nearest = (values * _SHORT_DECIMAL).round_().div_(_SHORT_DECIMAL)
    return nearest.clamp_(-_MAX_SHORT_DECIMAL, _MAX_SHORT_DECIMAL).ne_(values)
