"""Fill in what a recipe leaves to the case, and refuse one that the case or the device cannot run."""

from dataclasses import replace

from torch import nn

from rankwise.capture.live import parameter_shapes
from rankwise.internals.distributed import fake_world
from rankwise.internals.trees import tensors
from rankwise.parity.budget import Budget, Resources
from rankwise.parity.case import Case
from rankwise.parity.errors import ModelError, model_code
from rankwise.parity.evidence.features import axes_of
from rankwise.parity.layout import TP, Layout
from rankwise.parity.runs.builder import build_if_small, size_without_building
from rankwise.parity.runs.recipe import NO_DDP_ON_DTENSORS, apply_case
from rankwise.parity.runs.targets import device_class
from rankwise.parity.storage.scratch import scratch_root
from rankwise.parity.storage.spill import TensorSpill
from rankwise.parity.world import device_mesh
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.recipe import Recipe

# The two default meshes.
_WITH_TP = Layout(dp_shard=2, sharing=((TP, 2),))
_WITHOUT_TP = Layout(dp_shard=2)


def validate_recipe(case: Case, recipe: Recipe) -> None:
    """Refuse a recipe that the case or the device cannot run. The recipe must have its mesh."""
    device_class(recipe).validate(recipe)
    layout = Layout.of(recipe)
    if layout.tp > 1 and (why := case.why_no_tp(layout.tp)):
        raise UsageError(f"the mesh {recipe.mesh} cannot be used{why}")
    if layout.tp > 1 and case.has_tp_plan and layout.sharding(recipe) == "ddp":
        raise UsageError(NO_DDP_ON_DTENSORS)
    for axis in layout.case_axes:
        if not (case.parallelize or case.shard_inputs or (axis == TP and case.tp_plan)):
            hooks = "neither TP_PLAN nor parallelize, nor" if axis == TP else "neither parallelize nor"
            raise UsageError(f"the mesh {recipe.mesh} has {axis} > 1, but the case has {hooks} shard_inputs")


def with_default_mesh(case: Case, recipe: Recipe) -> Recipe:
    """The recipe with a mesh, validated. It may replace the process group, so it needs a process of its own."""
    if recipe.mesh is None and case.default_mesh:
        recipe = replace(recipe, mesh=MeshShape.parse(case.default_mesh))
    elif recipe.mesh is None:
        recipe = replace(recipe, mesh=(_WITH_TP if _uses_tensor_axis(case, recipe) else _WITHOUT_TP).shape)
    validate_recipe(case, recipe)
    return recipe


def _uses_tensor_axis(case: Case, recipe: Recipe) -> bool:
    """Whether the case shards anything over tp. Without a plan, it tries the case's hooks in a fake process group."""
    if not case.can_shard or case.why_no_tp(_WITH_TP.tp):
        return False
    if case.has_tp_plan:
        return True
    model = _model_that_fits(case, replace(recipe, mesh=_WITHOUT_TP.shape))
    calls, shapes = case.new_calls(0), parameter_shapes(model)
    try:
        with fake_world(_WITH_TP.shape.world_size), model_code():
            mesh = device_mesh(_WITH_TP.axes, "cpu")
            model = apply_case(model, case, mesh, TensorSpill(None))
            inputs = [tensor for _, tensor in tensors(case.shard_inputs(calls[0], mesh))] if case.shard_inputs else []
            has_slices = any(shapes.get(name, shape) != shape for name, shape in parameter_shapes(model).items())
            return has_slices or any(TP in axes_of(each, _WITH_TP.shape) for each in (*model.parameters(), *inputs))
    except ModelError:  # The real ranks will tell whether the fake process group was to blame.
        return True


def _model_that_fits(case: Case, recipe: Recipe) -> nn.Module:
    if (model := build_if_small(case, 1)) is not None:
        return model
    if size := size_without_building(case):
        budget = Budget(recipe, len(case.new_calls(0)), recipe.shape.world_size, on_gpus=False)
        budget.refuse_if_too_small(size, Resources.here(scratch_root()))
    return case.new_model()
