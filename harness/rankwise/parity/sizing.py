"""Find out how large the model is and whether the check fits, before a large model is built."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from rankwise.parity.budget import Budget, FreeGpuMemory, GpuBudget, Resources
from rankwise.parity.runs.builder import Builder, size_of, size_without_building
from rankwise.parity.runs.size import ModelSize
from rankwise.records.recipe import Recipe


@dataclass(frozen=True)
class FirstBuild:
    # A large model is built on the batch owners alone.
    model: nn.Module | None
    # Why the references must run on the CPU although the ranks have GPUs, if they must.
    gpu_shortage: str | None


def build_if_it_fits(
    builder: Builder, recipe: Recipe, calls: int, on_gpus: bool, announce: Callable[[str], None]
) -> FirstBuild:
    """Build the model for the first time, or refuse a check that will not fit. A collective."""
    world = builder.world
    if not builder.is_large:
        small = builder.build()
        shortage = _gpu_shortage(builder, recipe, world.broadcast(size_of(small)), announce) if on_gpus else None
        return FirstBuild(small, shortage)

    available = Resources.here(builder.scratch.folder)
    model = None
    size = world.broadcast(size_without_building(builder.case) if world.is_rank_0 else None)
    if size is None:  # The meta device will not do.
        model = builder.build_on_batch_owners()
        size = world.broadcast(size_of(nn.Identity() if model is None else model))
    budget = Budget(recipe, calls, len(builder.scratch.ranks_on_disk), on_gpus=world.device.type != "cpu")
    for theirs in world.all_gather(available):
        budget.refuse_if_too_small(size, theirs)
    announce(budget.describe(size))
    shortage = _gpu_shortage(builder, recipe, size, announce) if on_gpus else None
    return FirstBuild(builder.build_on_batch_owners() if model is None else model, shortage)


def _gpu_shortage(builder: Builder, recipe: Recipe, size: ModelSize, announce: Callable[[str], None]) -> str | None:
    """Why the references do not fit on the GPUs, if so. It refuses a model that does not fit there even alone."""
    world = builder.world
    budget = GpuBudget(recipe, size, world.all_gather(FreeGpuMemory.here(world.device)))
    budget.refuse_if_too_small()
    shortage = budget.shortage()
    if shortage:
        announce(f"the references run on the CPU: {shortage}")
    return shortage
