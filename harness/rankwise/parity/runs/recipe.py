"""Apply a recipe to a model: tensor parallelism, recomputation, compile, data parallelism, in that order."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp import MixedPrecision as Fsdp1Precision
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from rankwise.capture.live import parameter_names
from rankwise.internals import distributed
from rankwise.internals.distributed import MixedPrecision, checkpoint_wrapper, plain_name
from rankwise.internals.dynamo import compiled_modules, make_traceable
from rankwise.parity.case import Case
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.layout import TP
from rankwise.parity.runs.blocks import blocks, replace_blocks
from rankwise.parity.storage.spill import TensorSpill
from rankwise.parity.world import World
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

NO_DDP_ON_DTENSORS = "DDP cannot be combined with parameters that are DTensors, as under a TP plan; use fsdp2 or fsdp1"
_aten = torch.ops.aten
# Selective recomputation keeps the results of these.
_WORTH_SAVING = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default)


@dataclass(frozen=True)
class DoneByCase:
    """What `build()` and `parallelize()` have done already. The recipe does none of it again."""

    data_parallel: str | None = None
    fsdp_units: Mapping[str, MixedPrecision] = field(default_factory=dict)
    recomputes: bool = False
    compiles: bool = False
    # Its DDP gives every rank the first one's buffers before each forward.
    broadcasts_buffers: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "DoneByCase":
        ddp = distributed.outer_ddp(model)
        return cls(
            data_parallel=distributed.data_parallelism_in(model),
            fsdp_units=distributed.fsdp_units(model),
            recomputes=distributed.is_checkpointed(model),
            compiles=any(True for _ in compiled_modules(model)),
            broadcasts_buffers=ddp is not None and ddp.will_sync_module_buffers(),
        )

    @property
    def words(self) -> tuple[str, ...]:
        """The verdict's words for it."""
        done = {"sharded": self.data_parallel, "checkpointed": self.recomputes, "compiled": self.compiles}
        return tuple(word for word, is_done in done.items() if is_done)

    def remainder(self, recipe: Recipe) -> Recipe:
        """What is left for the recipe to do."""
        changes: dict[str, Any] = {}
        if self.data_parallel:
            changes["data_parallel"] = "none"
        if self.recomputes:
            changes["ac"] = "none"
        if self.compiles:
            changes["backend"] = None
        # A checkpoint that holds FSDP's hooks cannot be traced.
        if self.fsdp_units and recipe.compile_scope == "block":
            changes["compile_scope"] = "inner"
        return replace(recipe, **changes)


def apply_case(model: nn.Module, case: Case, mesh: DeviceMesh, spill: TensorSpill) -> nn.Module:
    """Apply the case's own part: its TP plan, and its `parallelize`."""

    def spill_shard(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None:  # Or every dp rank would hold its tp shard of the whole model until FSDP comes.
            distributed.replace_local(parameter, spill.share)

    # Inputs that are DTensors need parameters that are, even when there is one tp rank.
    if case.tp_plan and (mesh[TP].size() > 1 or case.shard_inputs):
        with register_module_parameter_registration_hook(spill_shard) if spill.folder else contextlib.nullcontext():
            parallelize_module(model, mesh[TP], copy.deepcopy(dict(case.tp_plan)))
    if case.parallelize:
        model = case.parallelize(model, mesh)
        if not isinstance(model, nn.Module):
            raise UsageError(f"parallelize() must return the model, not {type(model).__name__}")
    return model


def apply_recipe(
    model: nn.Module, recipe: Recipe, world: World, evidence: Evidence | None, compiles: bool, experts: Collection[str]
) -> nn.Module:
    """Apply the rest of the recipe. With no `evidence`, it adds no observer. `experts` name parameters."""
    has_blocks = any(blocks(model))
    scope = recipe.compile_scope if has_blocks or recipe.compile_scope == "inner" else "block"
    traced_by_case: set[nn.Module] = set()
    compilation = evidence.compilation if evidence else None
    if compilation:
        for name, unit in list(compiled_modules(model)):
            compilation.watch_compiled(plain_name(name) or "the model", unit)
            traced_by_case.update(unit.modules())
    compiles = compiles and recipe.backend is not None

    def compiled(name: str, module: nn.Module) -> nn.Module:
        if not compiles:
            return module
        dynamic = {"auto": None, "on": True, "off": False}[recipe.dynamic]
        unit = cast(nn.Module, torch.compile(module, backend=recipe.backend or "", dynamic=dynamic))
        if compilation:
            compilation.watch_compiled(name, unit)
        return unit

    def prepared(name: str, block: nn.Module) -> nn.Module:
        traced = block in traced_by_case or (compiles and scope != "inner")
        if evidence:
            evidence.watch_block(name, block, in_compiled_model=compiles and scope == "model")
        if scope == "inner":
            block = compiled(name, block)
        if evidence and recipe.ac != "none":
            evidence.recomputation.watch(block, traced)
        block = _with_recomputation(block, recipe.ac)
        if scope == "model" and compiles:
            make_traceable(block)
        return compiled(name, block) if scope == "block" else block

    if has_blocks:
        replace_blocks(model, prepared)
    elif (ddp := distributed.outer_ddp(model)) is not None:  # DDP's own forward must not be recomputed.
        ddp.module = prepared("the model", ddp.module)
    else:
        model = prepared("the model", model)
    if scope == "model" and compiles:
        make_traceable(model)
    model = _data_parallel(model, recipe, world, has_blocks, experts)
    return compiled("the model", model) if scope == "model" else model


def _save_matmuls(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operator in _WORTH_SAVING else CheckpointPolicy.PREFER_RECOMPUTE


def _with_recomputation(block: nn.Module, ac: str) -> nn.Module:
    if ac == "none":
        return block
    if ac == "full":
        return checkpoint_wrapper(block)
    return checkpoint_wrapper(block, context_fn=functools.partial(create_selective_checkpoint_contexts, _save_matmuls))


def _data_parallel(
    model: nn.Module, recipe: Recipe, world: World, has_blocks: bool, experts: Collection[str]
) -> nn.Module:
    low = torch.bfloat16 if recipe.dtype == "bfloat16" else None
    sharding = world.layout.sharding(recipe)
    wrap: Any
    if sharding is None:
        return model
    if sharding == "ddp":
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise UsageError(NO_DDP_ON_DTENSORS)
        with warnings.catch_warnings():
            # What torch offers in its place still copies the first rank's buffers at the start.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # Buffers are compared per rank, and a parameter may get no gradient.
            return nn.parallel.DistributedDataParallel(
                model, process_group=world.data_group, broadcast_buffers=False, find_unused_parameters=True
            )
    if sharding == "fsdp2":
        policy = MixedPrecisionPolicy(param_dtype=low, reduce_dtype=low and torch.float32)
        wrap = functools.partial(fully_shard, mesh=world.data_mesh, mp_policy=policy)
        if experts:
            wrap = functools.partial(
                wrap, shard_placement_fn=distributed.on_own_mesh(_named(model, experts), world.expert_mesh)
            )
    else:
        wrap = functools.partial(
            FullyShardedDataParallel,
            device_mesh=world.data_mesh,
            device_id=world.device,
            use_orig_params=True,
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if world.data_mesh.ndim > 1 else None,
            mixed_precision=Fsdp1Precision(low, torch.float32, cast_forward_inputs=True) if low else None,
        )
    if has_blocks:
        replace_blocks(model, lambda _, block: cast(nn.Module, wrap(block)))
    model = cast(nn.Module, wrap(model))
    # An expert has got the tokens of all ep ranks, whose batches FSDP's mean leaves out.
    for parameter in _named(model, experts):
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(functools.partial(_divide_gradient, world.layout.ep))
    return model


def _named(model: nn.Module, names: Collection[str]) -> set[nn.Parameter]:
    return {parameter for parameter, own in parameter_names(model).items() if own[0] in names}


def _divide_gradient(divisor: int, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        parameter.grad.div_(divisor)
