"""Fill in what a recipe leaves to the case, and refuse one that the case or the device cannot run."""

from dataclasses import replace

from torch import nn

from rankwise.internals.distributed import fake_world
from rankwise.internals.trees import tensors
from rankwise.parity.budget import Budget, Room
from rankwise.parity.case import Case
from rankwise.parity.errors import ModelError, model_code
from rankwise.parity.evidence import is_on_tensor_axis
from rankwise.parity.layout import Layout
from rankwise.parity.programs.builder import build_if_small, size_without_building
from rankwise.parity.programs.recipe import apply_case
from rankwise.parity.programs.targets import device_class
from rankwise.parity.scratch import Shelf, scratch_root
from rankwise.parity.world import device_mesh
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe

_WITH_TP, _WITHOUT_TP = Layout(shards=2, tensor_ranks=2), Layout(shards=2)


def settle(case: Case, recipe: Recipe) -> Recipe:
    """For a recipe that has its mesh."""
    device_class(recipe).accept(recipe)
    if (degree := Layout.of(recipe).tensor_ranks) > 1:
        if why := case.why_no_tp(degree):
            raise UsageError(f"the mesh {recipe.mesh} cannot be used{why}")
        if not case.can_shard:
            raise UsageError(
                f"the mesh {recipe.mesh} has tp > 1, but the case has neither TP_PLAN nor parallelize, nor shard_inputs"
            )
    return recipe


def with_default_mesh(case: Case, recipe: Recipe) -> Recipe:
    """In a process that is alone in its group, and has no more use for that."""
    if recipe.mesh is None:
        recipe = replace(recipe, mesh=(_WITH_TP if _uses_tensor_axis(case, recipe) else _WITHOUT_TP).shape)
    return settle(case, recipe)


def _uses_tensor_axis(case: Case, recipe: Recipe) -> bool:
    if not case.can_shard or case.why_no_tp(_WITH_TP.tensor_ranks):
        return False
    if case.tp_plan:
        return True
    model, calls = _model_that_fits(case, replace(recipe, mesh=_WITHOUT_TP.shape)), case.new_calls(0)
    try:
        with fake_world(_WITH_TP.shape.world_size), model_code():
            mesh = device_mesh(_WITH_TP, "cpu")
            sharded = list(apply_case(model, case, mesh, Shelf(None)).parameters())
            inputs = [tensor for _, tensor in tensors(case.shard_inputs(calls[0], mesh))] if case.shard_inputs else []
    except ModelError:  # The real ranks will tell whether that was the pretence's fault.
        return True
    return any(map(is_on_tensor_axis, [*sharded, *inputs]))


def _model_that_fits(case: Case, recipe: Recipe) -> nn.Module:
    if (model := build_if_small(case, 1)) is not None:
        return model
    if size := size_without_building(case):
        Budget(recipe, len(case.new_calls(0)), recipe.shape.world_size, False).check(size, Room.here(scratch_root()))
    return case.new_model()
