"""Apply a recipe to a model: tensor parallelism, checkpointing, compile, data parallelism, in that order."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, ShardingStrategy
from torch.distributed.fsdp import fully_shard as fsdp2
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from rankwise.internals.distributed import checkpoint_wrapper
from rankwise.internals.dynamo import make_traceable
from rankwise.internals.trees import map_tensors
from rankwise.parity.case import Case
from rankwise.parity.watch import Watch
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

_aten = torch.ops.aten
_WORTH_SAVING = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default)


def apply_recipe(model: nn.Module, case: Case, recipe: Recipe, world: World, watch: Watch) -> nn.Module:
    """`watch.backend` is the compiler to use, or None for eager."""
    model = case.after_sharding(_tensor_parallel(model, case, world))
    watch.see_sharding(model)
    has_blocks = any(blocks(model))
    scope = recipe.compile_scope if has_blocks or recipe.compile_scope == "inner" else "block"

    def compiled(name: str, module: nn.Module) -> nn.Module:
        if watch.backend is None:
            return module
        dynamic = {"auto": None, "on": True, "off": False}[recipe.dynamic]
        return watch.compiled_unit(name, torch.compile(module, backend=watch.backend, dynamic=dynamic))

    def prepared(name: str, block: nn.Module) -> nn.Module:
        watch.see_block(name, block, inside_unit=scope == "model")
        if scope == "inner":
            block = compiled(name, block)
        block = _checkpointed(block, recipe.ac, watch, traced=scope != "inner")
        if scope == "model" and watch.backend:
            make_traceable(block)
        return compiled(name, block) if scope == "block" else block

    if has_blocks:
        _replace_blocks(model, prepared)
    else:
        model = prepared("the model", model)
    if scope == "model" and watch.backend:
        make_traceable(model)
    model = _data_parallel(model, recipe, world, has_blocks)
    return compiled("the model", model) if scope == "model" else model


def blocks(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList, str]]:
    """Each repeated block's path, list and name in it: the children of the outermost `ModuleList`s."""
    for name, child in model.named_modules(remove_duplicate=False):
        if not name or "." in name:
            continue
        if isinstance(model, nn.ModuleList) and getattr(child.forward, "__func__", None) is not nn.Module.forward:
            yield prefix + name, model, name
        else:
            yield from blocks(child, f"{prefix}{name}.")


def _replace_blocks(model: nn.Module, wrap: Callable[[str, nn.Module], nn.Module]) -> None:
    wrapped: dict[nn.Module, nn.Module] = {}
    for path, owner, name in list(blocks(model)):
        block = owner.get_submodule(name)
        if block not in wrapped:
            wrapped[block] = wrap(path, block)
            wrapped[wrapped[block]] = wrapped[block]
        owner.register_module(name, wrapped[block])


def _tensor_parallel(model: nn.Module, case: Case, world: World) -> nn.Module:
    # Inputs that are DTensors need parameters that are, even when there is one tp rank.
    if case.tp_plan and (world.tp > 1 or case.shard_inputs):
        parallelize_module(model, world.mesh["tp"], copy.deepcopy(dict(case.tp_plan)))
    if case.parallelize:
        model = case.parallelize(model, world.mesh)
        if not isinstance(model, nn.Module):
            raise UsageError(f"parallelize() must return the model, not {type(model).__name__}")
    return model


def _save_matmuls(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operator in _WORTH_SAVING else CheckpointPolicy.PREFER_RECOMPUTE


def _checkpointed(block: nn.Module, ac: str, watch: Watch, traced: bool) -> nn.Module:
    if ac == "none":
        return block
    if not (traced and watch.backend):  # Inside a compiled region, a counting hook would break the graph.
        watch.count_recomputation(block)
    if ac == "full":
        return checkpoint_wrapper(block)
    return checkpoint_wrapper(block, context_fn=functools.partial(create_selective_checkpoint_contexts, _save_matmuls))


def _data_parallel(model: nn.Module, recipe: Recipe, world: World, has_blocks: bool) -> nn.Module:
    low = torch.bfloat16 if recipe.dtype == "bfloat16" else None
    wrap: Any
    if recipe.sharding is None:
        return model
    if recipe.sharding == "ddp":
        # Buffers are compared per rank, and a parameter may get no gradient.
        return nn.parallel.DistributedDataParallel(
            model, process_group=world.data_group, broadcast_buffers=False, find_unused_parameters=True
        )
    if recipe.sharding == "fsdp2":
        policy = MixedPrecisionPolicy(param_dtype=low, reduce_dtype=low and torch.float32)
        wrap = functools.partial(fsdp2, mesh=world.data_mesh, mp_policy=policy)
    else:
        wrap = functools.partial(
            FullyShardedDataParallel,
            device_mesh=world.data_mesh,
            device_id=world.device,
            use_orig_params=True,
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if world.data_mesh.ndim > 1 else None,
            mixed_precision=MixedPrecision(low, torch.float32, cast_forward_inputs=True) if low else None,
        )
    if has_blocks:
        _replace_blocks(model, lambda _, block: cast(nn.Module, wrap(block)))
    return cast(nn.Module, wrap(model))


def lower_precision(model: nn.Module, recipe: Recipe, under_fsdp: bool) -> None:
    """Make a model compute in bfloat16 as FSDP's mixed precision does: parameters and block inputs, not buffers."""
    for module in model.modules():
        if hasattr(module, "running_mean"):  # BatchNorm's kernels want statistics and weights in one dtype.
            for buffer in module.buffers(recurse=False):
                buffer.data = to_bfloat16(buffer.data)
    if under_fsdp:
        return
    for parameter in model.parameters():
        parameter.data = to_bfloat16(parameter.data)
    if recipe.sharding in ("fsdp1", "fsdp2"):
        for _, owner, name in blocks(model):
            owner.get_submodule(name).register_forward_pre_hook(_cast_inputs, with_kwargs=True)


def to_bfloat16(value: Any) -> Any:
    return value.bfloat16() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(to_bfloat16, (args, kwargs))
