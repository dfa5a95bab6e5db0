"""Find which elements a case's plain slices hold, by running `parallelize` on weights that are their own indices."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from rankwise.capture import live
from rankwise.capture.slices import PADDING, PlainParameter, SliceMap
from rankwise.judge.shard import Shard
from rankwise.parity.errors import ModelError, model_code
from rankwise.parity.runs.builder import Builder
from rankwise.records.errors import UsageError

# Each pass carries one digit of every element's number. The digits are 2 to 127: every dtype from int8 and bfloat16 up
# holds those exactly, and padding is zeros or ones.
_LOWEST_DIGIT, _BASE = 2, 126
_CANNOT_TELL = "cannot tell which elements of the plain model's weights {name} holds: {why}"


def find_slices(builder: Builder, sharded: nn.Module, parallelize: Callable[[nn.Module], nn.Module]) -> SliceMap:
    """`sharded` is what `parallelize` has made of the real weights. A collective."""
    plain = builder.build()
    named = live.parameter_names(plain)
    starts = itertools.accumulate((parameter.numel() for parameter in named), initial=0)
    sources = [
        PlainParameter(tuple(own), tuple(each.shape), start)
        for (each, own), start in zip(named.items(), starts, strict=False)
    ]
    total = sum(parameter.numel() for parameter in named)
    real = _weights(sharded)
    passes = next(count for count in itertools.count(1) if _BASE**count >= total)
    indices = [torch.zeros(shard.box.extent, dtype=torch.int64) for shard in real]
    # Where every pass so far has given a digit, and where it has given the real value.
    are_digits, are_constant = ([torch.ones(each.shape, dtype=torch.bool) for each in indices] for _ in range(2))
    for place in range(passes):
        digits = _weights_after(builder, sources, _BASE**place, parallelize)
        if [each.place for each in digits] != [each.place for each in real]:
            raise UsageError(_CANNOT_TELL.format(name="a slice", why="parallelize() cuts other weights otherwise"))
        for number, (shard, real_shard) in enumerate(zip(digits, real, strict=True)):
            values = _values(shard)
            digit = values.long() - _LOWEST_DIGIT
            are_digits[number] &= (digit >= 0) & (digit < _BASE) & (digit + _LOWEST_DIGIT == values)
            are_constant[number] &= values == _values(real_shard)
            indices[number] += digit * _BASE**place

    weights = [parameter.detach().flatten() for parameter in named]
    shapes = {name: source.shape for source in sources for name in source.names}
    found, refusal = [], None
    for shard, index, is_digit, is_constant in zip(real, indices, are_digits, are_constant, strict=True):
        is_held = is_digit & (index < total)
        index = index.masked_fill_(~is_held, PADDING)
        has_own_place = shapes.get(shard.key.name) == shard.shape
        fits = bool((is_held if has_own_place else is_held | is_constant).all())
        if fits and _gives(index, sources, weights, _values(shard)):
            found.append(replace(shard, values=builder.spill.share(index)))
        elif not has_own_place:  # Or it is judged as the parameter that its name says.
            why = "parallelize() must only move a weight's elements, and pad with a constant"
            refusal = refusal or _CANNOT_TELL.format(name=shard.key.name, why=why)
    if refusal := next(filter(None, builder.world.all_gather(refusal)), None):
        raise UsageError(refusal)
    return SliceMap(sources, found)


def _weights(model: nn.Module) -> list[Shard]:
    with model_code():
        return [each for each in live.weights(live.local_parameters(model)) if isinstance(each.values, torch.Tensor)]


def _values(shard: Shard) -> torch.Tensor:
    assert isinstance(shard.values, torch.Tensor)
    return shard.values.cpu()


def _weights_after(
    builder: Builder, sources: list[PlainParameter], unit: int, parallelize: Callable[[nn.Module], nn.Module]
) -> list[Shard]:
    """This rank's weights, if each element of the plain model is the digit of its number that counts `unit`."""
    model = builder.build()
    for parameter, source in zip(live.parameter_names(model), sources, strict=True):
        numbers = torch.arange(source.start, source.start + parameter.numel())
        digits = numbers.floor_divide_(unit).remainder_(_BASE).add_(_LOWEST_DIGIT)
        parameter.data = builder.spill.share(digits.view(source.shape).to(parameter.data))
    try:
        return _weights(parallelize(model))
    except ModelError as error:
        why = f"on weights that are their own indices, parallelize() raised {str(error).splitlines()[0]}"
        raise UsageError(_CANNOT_TELL.format(name="a slice", why=why)) from error


def _gives(
    index: torch.Tensor, sources: list[PlainParameter], weights: list[torch.Tensor], values: torch.Tensor
) -> bool:
    """Whether the index, applied to the plain model's real weights, gives the slice's."""
    is_held = index != PADDING
    numbers, values = index[is_held], values[is_held]
    if not len(numbers):
        return True
    low, high = map(int, numbers.aminmax())
    for source, weight in zip(sources, weights, strict=True):
        if source.start <= high and low < source.start + len(weight):
            is_own = (numbers >= source.start) & (numbers < source.start + len(weight))
            if not torch.equal(weight.cpu()[numbers[is_own] - source.start].to(values.dtype), values[is_own]):
                return False
    return True
