"""Private corners of c10d, FSDP and the module wrappers."""

import contextlib
import logging
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import _get_registry
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper, checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from rankwise.internals.versions import torch_is_at_least
from rankwise.records.errors import UsageError

__all__ = ["AsyncCollectiveTensor", "checkpoint_wrapper"]

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def plain_name(name: str) -> str:
    """A module's or parameter's name without the parts that wrappers add."""
    return _WRAPPER_NAMES.sub("", name).removesuffix(".")


def class_as_built(module: nn.Module) -> type:
    """A module's class without the wrappers and subclasses that compile, checkpointing and FSDP add."""
    for name, child in module.named_children():
        if _WRAPPER_NAMES.fullmatch(name):
            return class_as_built(child)
    own = (kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule) and "_rankwise" not in vars(kind))
    return next(own)


def outer_ddp(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, nn.parallel.DistributedDataParallel) else None


def settle_ddp_buckets(model: nn.Module) -> None:
    """Have DDP replace its first buckets now, as its second forward would. A collective, if it does."""
    if (ddp := outer_ddp(model)) is not None and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def without_ddp(model: nn.Module) -> nn.Module:
    """The model inside DDP. `plain_name` cannot drop DDP's `module.`, which could be the user's own name."""
    ddp = outer_ddp(model)
    inner: nn.Module = model if ddp is None else ddp.module
    return inner


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The full value as a plain tensor. Gradients flow back through it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reduce_masked_partial(value: Any) -> Any:
    """Reduce the masked partial sum that a sharded lookup gives, which torch can reduce only once."""
    if not isinstance(value, DTensor) or not any(hasattr(each, "mask_buffer") for each in value.placements):
        return value
    return value.redistribute(placements=[Replicate() if each.is_partial() else each for each in value.placements])


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy of the full value on the CPU."""
    with torch.no_grad():
        return _awaited(full_tensor(tensor.detach())).to("cpu", copy=True).contiguous()


@contextlib.contextmanager
def default_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Make `group` the default process group meanwhile."""
    before = dist.group.WORLD
    dist.distributed_c10d._update_default_pg(group)
    try:
        yield
    finally:
        dist.distributed_c10d._update_default_pg(before)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def unlisted_gloo_group(name: str, ranks: list[int]) -> Any:
    """A Gloo group that only its members make, and that c10d does not know of. `name` must be new.

    Where the default group has a `device_id`, `new_group` would have the other ranks wait in `ncclCommSplit`.
    """
    store = dist.PrefixStore(name, default_store())
    timeout = dist.distributed_c10d._get_default_timeout(dist.Backend("gloo"))
    return dist.ProcessGroupGloo(store, ranks.index(dist.get_rank()), len(ranks), timeout)


def mesh_ranks(mesh: Any) -> list[int]:
    """The ranks that share a group with this one along any of a mesh's axes."""
    # After a trace, DTensor's caches can give real tensors the stand-in that the compiler made for their mesh.
    mesh = getattr(mesh, "real_obj", mesh)
    return [rank for group in mesh.get_all_groups() for rank in dist.get_process_group_ranks(group)]


def with_last_two_axes_as_one(mesh: Any) -> Any:
    """A collective."""
    *outer, first, second = mesh.mesh_dim_names
    flat = mesh[first, second]._flatten()
    return type(mesh)._concatenate([mesh[tuple(outer)], flat]) if outer else flat


def on_own_mesh(parameters: Collection[nn.Parameter], mesh: Any) -> Callable[[nn.Parameter], Any]:
    """A `shard_placement_fn` with which FSDP2 shards these parameters on another mesh than the rest."""
    if not torch_is_at_least("2.12"):
        raise UsageError("FSDP2 can leave an ep axis out only from torch 2.12; use --data-parallel none")
    from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

    placement = _fsdp_common.ShardPlacementResult(None, _fsdp_init._get_mesh_info(mesh))  # type: ignore[arg-type]
    return lambda parameter: placement if parameter in parameters else None


def clear_sharding_cache() -> None:
    """Clear DTensor's caches. They outlive a model, and hand the next one meshes that are no input of its graph."""
    from torch.distributed.tensor import debug

    if torch_is_at_least("2.11"):
        debug._clear_sharding_prop_cache()


def _fsdp1_units(model: nn.Module) -> list[Any]:
    return [unit for unit in model.modules() if issubclass(type(unit), FullyShardedDataParallel)]


@dataclass(frozen=True, eq=False)
class LocalShard:
    """A rank's part of a tensor of `shape`: the block of size `extent` that starts at `offset`."""

    values: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    # Under FSDP1 it holds only a slice of the flattened block, from this element on.
    flat_start: int | None = None


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor).detach().to_dense()


def _shard_bounds(spec: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The offset and extent of this rank's shard, or None if it is no single block. All ranks give None or none."""
    offset = [0] * len(spec.shape)
    extent = list(spec.shape)
    cuts = list(zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate(), strict=True))
    # FSDP2 cuts what TP has already cut, and calls that strided. So TP's cut comes first.
    cuts.sort(key=lambda cut: getattr(cut[0], "split_factor", 1))
    parts = [1] * len(extent)
    for placement, size, coordinate in cuts:
        if placement.is_replicate():
            continue
        dim = getattr(placement, "dim", None)
        if dim is None or getattr(placement, "split_factor", 1) not in (1, parts[dim]):
            return None
        length = math.ceil(extent[dim] / size)
        start = min(coordinate * length, extent[dim])
        offset[dim] += start
        extent[dim] = min(length, extent[dim] - start)
        parts[dim] *= size
    return tuple(offset), tuple(extent)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside a wrapper subclass, such as a weight that is quantised or cast to float8 on use."""
    while is_traceable_wrapper_subclass(tensor):
        names, _ = tensor.__tensor_flatten__()
        tensor = getattr(tensor, names[0])
    return tensor


def local_shard(tensor: torch.Tensor) -> LocalShard:
    """This rank's part of a tensor, without a copy. A partial sum, or a shard that is no single block, is gathered."""
    if isinstance(tensor, DTensor) and (bounds := _shard_bounds(tensor._spec)):
        return LocalShard(unwrapped(_awaited(tensor._local_tensor)), tuple(tensor.shape), *bounds)
    values = unwrapped(_awaited(full_tensor(tensor.detach())))
    return LocalShard(values, tuple(values.shape), (0,) * values.ndim, tuple(values.shape))


def placed_like(gradient: DTensor, parameter: DTensor) -> torch.Tensor:
    """A gradient, redistributed to its parameter's placements."""
    if gradient.device_mesh != parameter.device_mesh or gradient.placements == parameter.placements:
        return gradient
    with torch.no_grad():
        return gradient.redistribute(parameter.device_mesh, parameter.placements)


def flat_parameters(model: nn.Module) -> list[tuple[list[str], LocalShard, LocalShard | None]]:
    """For each parameter that FSDP1 has flattened: its names, and this rank's slices of it and of its gradient."""
    paths: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    found = []
    for handle in (unit._handle for unit in _fsdp1_units(model) if unit._handle):
        flat = handle.flat_param
        gradients = handle.sharded_grad
        for index, (name, module, _) in enumerate(flat._param_infos):
            tied = [(i.param_name, i.module) for i in flat._shared_param_infos if i[3:5] == (name, module)]
            names = [f"{path}.{own}".lstrip(".") for own, owner in ((name, module), *tied) for path in paths[owner]]
            spec = flat._param_extensions[index]
            extent = tuple(flat._shapes[index])
            info = flat._shard_param_infos[index]
            bounds = _shard_bounds(spec) if spec else None
            offset = bounds[0] if bounds else (0,) * len(extent)
            place = tuple(spec.shape) if spec else extent, offset, extent, info.intra_param_start_idx or 0
            run = slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) if info.in_shard else slice(0)
            is_none = gradients is None or (flat._params is not None and _has_no_gradient(flat, index))
            gradient = None if is_none else LocalShard(gradients.detach()[run], *place)
            found.append((names, LocalShard(_flat_shard(flat)[run], *place), gradient))
    return found


def flat_names(model: nn.Module) -> Iterator[tuple[torch.Tensor, list[str]]]:
    """Each of FSDP1's flat parameters, and the names of the parameters in it."""
    paths = {module: path for path, module in model.named_modules()}
    for flat in (unit._handle.flat_param for unit in _fsdp1_units(model) if unit._handle):
        infos = (*flat._param_infos, *flat._shared_param_infos)
        yield flat, [f"{paths[info.module]}.{info.param_name}".lstrip(".") for info in infos]


def _flat_shard(flat: Any) -> torch.Tensor:
    """This rank's part of a flat parameter. `_local_shard` exists from the first forward on."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat).detach()
    return shard


def _has_no_gradient(flat: Any, index: int) -> bool:
    return not flat._params[index].requires_grad or bool(flat._is_grad_none_mask[index])


def reshard(model: nn.Module) -> None:
    """Free FSDP2's gathered parameters. Its root keeps them after a forward with no backward."""
    for module in model.modules():
        if issubclass(type(module), FSDPModule):
            module.reshard()  # type: ignore[operator]


def fsdp1_gathered(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """A block in which FSDP1's parameters are whole, if the model has any."""
    units = _fsdp1_units(model)
    return units[0].summon_full_params(model, writeback=False) if units else contextlib.nullcontext()


def fsdp1_flat_gradients(model: nn.Module) -> list[torch.Tensor]:
    """FSDP1's gradients, which outlive `zero_grad`: only its next forward frees them."""
    flat = (unit._flat_param for unit in _fsdp1_units(model))
    return [each.grad for each in flat if each is not None and each.grad is not None]


def without_checkpoint_log() -> contextlib.AbstractContextManager[object]:
    """Silence the debug line for each tensor of a checkpoint, which pytest would add to a failure's report."""
    return mock.patch.object(logging.getLogger("c10d-NullHandler-dcp_logger"), "disabled", True)


def local_weights(model: nn.Module) -> list[torch.Tensor]:
    """This rank's part of every parameter, to be changed in place."""
    handles = [(unit, unit._handle) for unit in _fsdp1_units(model) if unit._handle]
    for unit, handle in handles:
        if hasattr(handle.flat_param, "_local_shard"):
            _reshard(unit, handle, True)  # The root would go on using its gathered copy.
    if handles:
        return [_flat_shard(handle.flat_param) for _, handle in handles]
    made = (p for p in model.parameters() if not isinstance(p, nn.UninitializedParameter))
    return [(p._local_tensor if isinstance(p, DTensor) else p).detach() for p in made]


def keywords_of_module_call() -> dict[str, Any]:
    """The keyword arguments of the module call that runs the current hook."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("nn/modules/module.py"):
        frame = frame.f_back
    return dict(frame.f_locals.get("kwargs", {})) if frame else {}


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_tensors(module: nn.Module) -> Iterator[Any]:
    """A module's parameters as its forward sees them. Under FSDP1 they are plain attributes."""
    yield from module._parameters.values()
    yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))


def replace_local(parameter: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Give this rank's part of a parameter other memory."""
    local = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
    local.data = change(local.data)


@dataclass(frozen=True)
class MixedPrecision:
    """What an FSDP unit does to dtypes."""

    parameters: torch.dtype | None = None
    casts_inputs: bool = False
    outputs: torch.dtype | None = None


def fsdp_units(model: nn.Module) -> dict[str, MixedPrecision]:
    """The mixed precision of each FSDP unit, by its name in the plain model."""
    units = {}
    module: Any
    for name, module in model.named_modules():
        if issubclass(type(module), FSDPModule):
            policy = module._get_fsdp_state()._mp_policy
            units[plain_name(name)] = MixedPrecision(
                policy.param_dtype, policy.cast_forward_inputs, policy.output_dtype
            )
        elif issubclass(type(module), FullyShardedDataParallel):
            policy = module.mixed_precision
            casts = policy.cast_forward_inputs or (policy.cast_root_forward_inputs and not plain_name(name))
            units[plain_name(name)] = MixedPrecision(policy.param_dtype, casts)
    return units


def has_fsdp1(model: nn.Module) -> bool:
    return bool(_fsdp1_units(model))


def tensor_groups(model: nn.Module) -> set[tuple[int, ...]]:
    """The ranks of each mesh axis on which some parameter is a DTensor, other than FSDP's own axes."""

    def groups_of(meshes: Iterable[Any]) -> set[tuple[int, ...]]:
        groups = (mesh.get_group(axis) for mesh in set(meshes) for axis in range(mesh.ndim) if mesh.size(axis) > 1)
        return {tuple(dist.get_process_group_ranks(group)) for group in groups}

    meshes = [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
    flat = [unit._handle.flat_param for unit in _fsdp1_units(model) if unit._handle]
    meshes += [spec.mesh for each in flat for spec in each._param_extensions if spec]
    states: list[Any] = [each._get_fsdp_state() for each in model.modules() if issubclass(type(each), FSDPModule)]  # type: ignore[operator]
    # From torch 2.12, a module may have several groups of parameters.
    units = [
        unit for state in states for unit in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ]
    return groups_of(meshes) - groups_of(unit.mesh_info.mesh for unit in units if unit)


def data_parallelism_in(model: nn.Module) -> str | None:
    for module in model.modules():
        if issubclass(type(module), FSDPModule):
            return "fsdp2"
        if issubclass(type(module), FullyShardedDataParallel):
            return "fsdp1"
        if isinstance(module, nn.parallel.DistributedDataParallel) or "replicate" in (_get_registry(module) or ()):
            return "ddp"
    return None


def is_checkpointed(model: nn.Module) -> bool:
    """Whether a module recomputes its activations: by a wrapper, the composable API or transformers' switch."""
    return any(
        isinstance(module, CheckpointWrapper)
        or "checkpoint" in (_get_registry(module) or ())
        or vars(module).get("gradient_checkpointing") is True
        for module in model.modules()
    )


@contextlib.contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Make a lone process the first of `size` ranks, whose collectives do nothing. It leaves no group behind."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
