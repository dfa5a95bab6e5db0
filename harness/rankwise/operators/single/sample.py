"""A sample: one call of an operator. It runs from its own source text, so a script can repeat it exactly."""

import math
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

_REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class Code:
    """An argument that is source text already, such as a tensor's name."""

    text: str


class NoSourceText(Exception):
    """An argument has no source text."""


def tensor_name(number: int) -> str:
    return string.ascii_lowercase[number] if number < 26 else f"t{number}"


def source_text(value: Any) -> str:
    """The Python expression for an argument."""
    if isinstance(value, Code):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, slice):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(source_text, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(source_text, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{source_text(key)}: {source_text(item)}" for key, item in value.items()) + "}"
    raise NoSourceText(type(value).__name__)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value)


@dataclass(frozen=True, eq=False)
class Sample:
    """The call `callee(*args, **kwargs)`, in which the names a, b, c, ... stand for `tensors`."""

    callee: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: tuple[torch.Tensor, ...]
    # Source lines that define what the call needs besides torch.
    prelude: tuple[str, ...] = ()
    # False if the operator leaves its values open, as `empty_like` does. Its shapes still count.
    has_defined_values: bool = True
    # Whether each draw gives a constant, so that the values behind a dropout can be compared.
    randomness_off: bool = False
    # True if the call runs on a GPU alone, as one of a Triton kernel does.
    needs_gpu: bool = False
    # The integers that are inputs too, by the names that stand for them.
    integers: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, callee: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], **rest: Any) -> "Sample":
        tensors: list[torch.Tensor] = []

        def named(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if value.layout != torch.strided:
                raise NoSourceText("sparse tensor")
            dense = value.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
            tensors.append(dense.requires_grad_(value.requires_grad))
            return Code(tensor_name(len(tensors) - 1))

        args, keywords = _mapped((args, kwargs), named)
        source_text((args, keywords))  # It raises if there is none.
        return cls(callee, args, keywords, tuple(tensors), **rest)

    @property
    def call(self) -> str:
        arguments = [
            *map(source_text, self.args),
            *(f"{name}={source_text(value)}" for name, value in self.kwargs.items()),
        ]
        return f"{self.callee}({', '.join(arguments)})"

    @property
    def parameters(self) -> str:
        integers = (f"{name}={value}" for name, value in self.integers.items())
        return ", ".join([*map(tensor_name, range(len(self.tensors))), *integers])

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    @property
    def sizes(self) -> list[int]:
        """The distinct sizes above 1, largest first."""
        return sorted({size for shape in self.shapes for size in shape if size > 1}, reverse=True)

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    def resized(self, sizes: Mapping[int, int]) -> "Sample":
        """The sample with each size in `sizes` replaced in all dimensions, so that those that must agree still do."""
        return replace(self, tensors=tuple(_resized(tensor, sizes) for tensor in self.tensors))

    def with_randomness(self) -> "Sample":
        """The sample with its random draws switched on again."""
        return replace(self, randomness_off=False) if self.randomness_off else self

    def with_sizes_read(self) -> "Sample":
        """The sample with each size in a shape argument read from a tensor, as a model's `view` does it."""
        places = {
            size: Code(f"{tensor_name(number)}.shape[{dim}]")
            for number, shape in reversed(list(enumerate(self.shapes)))
            for dim, size in enumerate(shape)
            if size > 1
        }

        def read(value: Any) -> Any:
            is_shape = isinstance(value, list | tuple) and all(type(item) is int for item in value)
            return tuple(places.get(item, item) for item in value) if is_shape else value

        return replace(self, args=tuple(map(read, self.args)))

    def with_integers_as_inputs(self) -> "Sample":
        """The sample with each integer above 1 passed in, so that it can be symbolic. Dynamo keeps 0 and 1 constant."""
        integers: dict[str, int] = {}

        def named(value: Any) -> Any:
            if type(value) is not int or value <= 1:
                return value
            integers[name := f"n{len(integers)}"] = value
            return Code(name)

        args, kwargs = _mapped((self.args, self.kwargs), named)
        return replace(self, args=args, kwargs=kwargs, integers=integers)

    def with_other_arguments(self) -> Iterator["Sample"]:
        """Samples with the same tensors, and one other argument changed. The operator may refuse some of these."""
        values: list[Any] = []
        _mapped((self.args, self.kwargs), values.append)
        for place, value in enumerate(values):
            for other in _others(value):
                rest = iter([*values[:place], other, *values[place + 1 :]])
                args, kwargs = _mapped((self.args, self.kwargs), lambda _, rest=rest: next(rest))  # type: ignore[misc]
                yield replace(self, args=args, kwargs=kwargs)


def _others(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1]
    if isinstance(value, float) and value:
        return [value / 2]
    return [other for other in _REDUCTIONS if other != value] if value in _REDUCTIONS else []


def _resized(tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """A resized copy. New floats lie between two old ones, so they stay in the operator's domain and tie with none."""
    values = tensor.detach()
    for dim, size in enumerate(tensor.shape):
        positions = torch.arange(sizes.get(size, size))
        kept = values.index_select(dim, positions % size)
        if len(positions) > size and values.is_floating_point():
            weights = torch.rand(kept.shape, generator=torch.Generator().manual_seed(dim), dtype=torch.float64)
            between = kept.lerp(values.index_select(dim, (positions + 1) % size), weights.to(kept.dtype))
            is_new = (positions >= size).view(-1, *[1] * (kept.ndim - dim - 1))
            kept = torch.where(is_new & between.isfinite(), between, kept)
        values = kept
    return values.clone().requires_grad_(tensor.requires_grad)
