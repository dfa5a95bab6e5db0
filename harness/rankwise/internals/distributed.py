"""Private corners of c10d, FSDP and the module wrappers."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor

__all__ = ["checkpoint_wrapper"]

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name).removesuffix(".")


def without_ddp(model: nn.Module) -> nn.Module:
    """DDP's `module.` would be in every name, and unlike the other wrappers' parts it could be the user's own."""
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel) else model


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The full value as a plain tensor. Gradients flow back through it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy of the full value on the CPU."""
    with torch.no_grad():
        value = whole(tensor.detach())
        if isinstance(value, AsyncCollectiveTensor):
            value = value.wait()
        return value.detach().to_dense().to("cpu", copy=True).contiguous()


@contextlib.contextmanager
def default_group(group: dist.ProcessGroup) -> Iterator[None]:
    before = dist.group.WORLD
    dist.distributed_c10d._update_default_pg(group)
    try:
        yield
    finally:
        dist.distributed_c10d._update_default_pg(before)


def forget_sharding_decisions() -> None:
    """DTensor's caches outlive a model, and hand the next one mesh objects that are no input of its graph."""
    from torch.distributed.tensor import debug

    if clear := getattr(debug, "_clear_sharding_prop_cache", None):
        clear()


def _fsdp1_units(model: nn.Module) -> list[Any]:
    return [unit for unit in model.modules() if type(unit) is FullyShardedDataParallel]


def full_parameters(model: nn.Module, gradients: bool) -> dict[str, torch.Tensor | None]:
    """Every parameter's full value or gradient, under each of its names in the plain model."""
    units = _fsdp1_units(model)
    gathered: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if units:
        gathered = FullyShardedDataParallel.summon_full_params(units[0], writeback=False, with_grads=gradients)
    copies: dict[int, torch.Tensor | None] = {}
    named = {}
    with gathered:
        flat = _flat_gradients(units) if gradients else {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name.endswith("_flat_param"):
                continue
            if id(parameter) not in copies:
                value = flat.get(id(parameter), parameter.grad) if gradients else parameter
                copies[id(parameter)] = None if value is None else snapshot(value)
            named[plain_name(name)] = copies[id(parameter)]
    return named


def _flat_gradients(units: list[Any]) -> dict[int, torch.Tensor | None]:
    """FSDP1 does not give a DTensor parameter its gradient, so cut it out of the gathered flat one."""
    found: dict[int, torch.Tensor | None] = {}
    for handle in (unit._handle for unit in units if unit._handle):
        flat = handle.flat_param
        if flat.grad is None:
            continue
        views = handle._get_unflat_views(flat.grad)
        for view, (name, module, _) in zip(views, flat._param_infos, strict=True):
            parameter = getattr(module, name)
            if isinstance(parameter, DTensor):
                found[id(parameter)] = view if parameter.grad is not None else None
    return found


def reshard(model: nn.Module) -> None:
    """FSDP2's root stays gathered after a forward with no backward."""
    for module in model.modules():
        if issubclass(type(module), FSDPModule):
            module.reshard()  # type: ignore[operator]


def local_weights(model: nn.Module) -> list[torch.Tensor]:
    """This rank's part of every parameter, to be changed in place."""
    handles = [(unit, unit._handle) for unit in _fsdp1_units(model) if unit._handle]
    for unit, handle in handles:
        _reshard(unit, handle, True)  # The root would go on using its gathered copy.
    if handles:
        return [handle.flat_param._local_shard for _, handle in handles]
    return [(p._local_tensor if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_tensors(module: nn.Module) -> Iterator[Any]:
    """A module's parameters as its forward sees them. Under FSDP1 they are plain attributes."""
    yield from module._parameters.values()
    yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))
