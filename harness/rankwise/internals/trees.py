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
    """A deep copy whose tensors are converted, new leaves. Strides, shared storage and `mark_dynamic` are kept."""
    by_storage: dict[object, dict[int, torch.Tensor]] = {}
    for _, tensor in tensors(value):
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel()
        storage = (
            (tensor.untyped_storage()._cdata, tensor.dtype) if is_dense and tensor.device.type != "xla" else id(tensor)
        )
        by_storage.setdefault(storage, {})[id(tensor)] = tensor
    replacements: dict[int, Any] = {}
    for group in by_storage.values():
        for tensor, fresh in zip(group.values(), _converted(list(group.values()), convert), strict=True):
            vars(fresh).update({name: mark for name, mark in vars(tensor).items() if "dynam" in name})
            replacements[id(tensor)] = fresh.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(value, replacements)


def _converted(views: list[torch.Tensor], convert: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
    first = views[0].detach()
    if len(views) == 1 and (first.layout != torch.strided or first.is_contiguous()):
        return [convert(first).clone()]
    # `clone` would make a sliced or expanded tensor dense, and part it from the other views.
    start = min(int(view.storage_offset()) for view in views)
    stop = max(int(view.storage_offset()) + _span(view) for view in views)
    base = convert(first.as_strided((stop - start,), (1,), start)).clone()
    copies = [base.as_strided(view.shape, view.stride(), view.storage_offset() - start) for view in views]
    # The compiler treats aliases by their common base, which a leaf that needs a gradient cannot have.
    keep_base = len(views) > 1 and not any(view.requires_grad for view in views)
    return copies if keep_base else [each.detach() for each in copies]


def _span(view: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))


def marked_dynamic(tensor: torch.Tensor) -> set[int]:
    """The dimensions that `mark_dynamic` has marked."""
    return set(getattr(tensor, "_dynamo_dynamic_indices", ()))


def map_tensors(convert: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Convert each tensor in a value. Unlike `copy_with`, it keeps the graph, and opens only registered containers."""
    return _pytree.tree_map_only(torch.Tensor, convert, value)


def zip_leaves(join: Callable[[str, list[Any]], Any], values: list[Any]) -> Any:
    """One value of the same structure as `values`, with each leaf joined from theirs. ValueError if they differ."""
    (first, structure), *others = (_pytree.tree_flatten_with_path(value) for value in values)
    if any(theirs != structure for _, theirs in others):
        raise ValueError("their structures differ")
    columns = zip(first, *(flat for flat, _ in others), strict=True)
    joined = [join(_pytree.keystr(column[0][0]), [leaf for _, leaf in column]) for column in columns]
    return _pytree.tree_unflatten(joined, structure)
