"""Find and replace the tensors in whatever a model takes or returns."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree


def leaves(value: Any, path: str = "", inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf with its path, such as `.logits` or `[0]`. Plain objects, such as a cache, are opened too."""
    if id(value) in inside:
        return
    children: list[tuple[str, Any]]
    if isinstance(value, torch.Tensor | torch.nn.Module | type | FunctionType | MethodType | ModuleType):
        children = []
    elif isinstance(value, Mapping):
        children = [(f".{key}", child) for key, child in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    elif dataclasses.is_dataclass(value):
        children = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif not _pytree.tree_is_leaf(value):
        children = [(f"[{index}]", child) for index, child in enumerate(_pytree.tree_leaves(value))]
    else:
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        names = [*getattr(value, "__dict__", ()), *(name for name in slots if not name.startswith("__"))]
        children = [(f".{name}", getattr(value, name, None)) for name in names]
    if not children:
        yield path, value
    for step, child in children:
        yield from leaves(child, path + step, (*inside, id(value)))


def tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def copy_with(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A deep copy whose tensors are converted, new leaves. Strides, aliases and `mark_dynamic` marks are kept."""
    replacements: dict[int, Any] = {}
    for _, tensor in tensors(value):
        if id(tensor) not in replacements:
            fresh = _converted(tensor.detach(), convert).requires_grad_(tensor.requires_grad)
            vars(fresh).update({name: mark for name, mark in vars(tensor).items() if "dynam" in name})
            replacements[id(tensor)] = fresh
    return copy.deepcopy(value, replacements)


def _converted(tensor: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return convert(tensor).clone()
    # `clone` would make a sliced or expanded tensor dense.
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return convert(tensor.as_strided((span,), (1,))).clone().as_strided(tensor.shape, tensor.stride()).detach()


def marked_dynamic(tensor: torch.Tensor) -> set[int]:
    return set(getattr(tensor, "_dynamo_dynamic_indices", ()))


def map_tensors(convert: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Unlike `copy_with`, this keeps the autograd graph, and opens only registered containers."""
    return _pytree.tree_map_only(torch.Tensor, convert, value)
