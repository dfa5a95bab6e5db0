"""The setup of a check: what is known of the case before the model has run."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rankwise.capture import live
from rankwise.capture.slices import SliceMap, changed_names
from rankwise.capture.source import definition_line
from rankwise.internals import distributed
from rankwise.internals.distributed import MixedPrecision, plain_name
from rankwise.judge.checksum import checksum
from rankwise.parity.case import Case
from rankwise.parity.errors import model_code
from rankwise.parity.evidence.features import axes_of
from rankwise.parity.iterations import Iteration, schedule
from rankwise.parity.layout import DP, EP, is_fsdp
from rankwise.parity.runs.blocks import blocks
from rankwise.parity.runs.builder import Builder
from rankwise.parity.runs.calls import Calls, SimulatedCalls, loss_weights, own_calls
from rankwise.parity.runs.devices import Device
from rankwise.parity.runs.precision import PrecisionPolicy
from rankwise.parity.runs.recipe import DoneByCase, apply_case
from rankwise.parity.runs.targets import device_class
from rankwise.parity.sizing import build_if_it_fits
from rankwise.parity.slicing import find_slices
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.world import World, device_mesh
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage


@dataclass(frozen=True)
class Autocast:
    """The autocast that the case's `context()` switches on."""

    dtype: torch.dtype | None = None
    # True if it is for another type of device than the ranks', and so does nothing.
    is_idle: bool = False


@dataclass(frozen=True)
class ModelFacts:
    """What building the model, and applying the case's `parallelize` to it, has shown."""

    # The names of each parameter that has several.
    ties: Sequence[tuple[str, ...]] = ()
    block_names: Sequence[str] = ()
    # The `file:line` of each block's forward, and under the empty name the model's.
    forward_lines: Mapping[str, str] = field(default_factory=dict)
    done_by_case: DoneByCase = field(default_factory=DoneByCase)
    # Whether `build()` gives the dp ranks different weights, and whether `parallelize()` then makes them equal.
    builds_differ: bool = False
    parallelize_equalizes: bool = False
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Of this rank's parameters: those that are plain slices, and those that the case has cut along ep.
    sliced_names: frozenset[str] = frozenset()
    expert_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Setup:
    """What all stages of a check share. `set_up` makes it."""

    case: Case
    recipe: Recipe
    scratch: Scratch
    builder: Builder
    calls: Calls
    iterations: Sequence[Iteration]
    # Where the model under test runs.
    device: Device
    # Why the references run on the CPU although the ranks have GPUs, if they do.
    gpu_shortage: str | None
    facts: ModelFacts
    # Which elements the plain slices hold, if there are any. A simulation has no need of it.
    slices: SliceMap | None
    # The data parallelism in effect, whether it is the case's own or the recipe's.
    sharding: str | None
    precision_policy: PrecisionPolicy
    autocast: Autocast

    @property
    def world(self) -> World:
        return self.scratch.world

    @property
    def reference_device(self) -> Device:
        return Device(torch.device("cpu") if self.gpu_shortage else self.world.device)

    @property
    def is_fsdp(self) -> bool:
        return is_fsdp(self.sharding)

    @property
    def takes_rank_0_weights(self) -> bool:
        """Whether all ranks get rank 0's weights in place of their own, from DDP or from the case's broadcast."""
        return self.facts.parallelize_equalizes or (self.facts.builds_differ and self.sharding == "ddp")

    def refusal_of_cpu(self, why: str) -> UsageError:
        """The error for references that fit on no GPU, and cannot run on the CPU."""
        return UsageError(f"{self.gpu_shortage}. They cannot run on the CPU either, since {why}; use fewer layers")


def set_up(
    case: Case,
    recipe: Recipe,
    scratch: Scratch,
    enter: Callable[[Stage, str], None] = lambda stage, where: None,
    announce: Callable[[str], None] = lambda text: None,
    needs_references: bool = True,
) -> Setup:
    """Make the inputs, and build the model to learn about it. A collective."""
    world = scratch.world
    device = device_class(recipe)(world.device)
    calls = _calls(case, recipe, world)
    builder = Builder(case, scratch)
    on_gpus = needs_references and device.torch_device.type == "cuda"
    first = build_if_it_fits(builder, recipe, len(calls.calls), on_gpus, announce)
    gpu_shortage = first.gpu_shortage
    facts = _facts_of(first.model, case, world)
    builder.reuse(first.model)
    del first
    slices = None
    if case.parallelize:
        enter("parallel", "building")
        facts, slices = _facts_after_parallelize(facts, builder, device)
        world.barrier()  # So that a rank that hangs in `parallelize` holds the others in this stage.
        enter("reference", "building")
    if (
        facts.done_by_case.data_parallel
        and facts.done_by_case.compiles
        and recipe.ac == "full"
        and not recipe.is_ac_chosen
    ):
        recipe = replace(recipe, ac="none")
    sharding = facts.done_by_case.data_parallel or world.layout.sharding(recipe)
    return Setup(
        case=case,
        recipe=recipe,
        scratch=scratch,
        builder=builder,
        calls=calls,
        iterations=schedule(len(calls.calls), not recipe.eval, recipe.steps),
        device=device,
        gpu_shortage=gpu_shortage,
        facts=facts,
        slices=slices,
        sharding=sharding,
        precision_policy=_precision_policy(recipe, facts, sharding),
        autocast=_autocast_of(case, world.device.type),
    )


def _calls(case: Case, recipe: Recipe, world: World) -> Calls:
    if world.is_simulated:
        return SimulatedCalls(case.new_calls(world.data_rank), world.data_rank, shares_direction=False)
    calls = own_calls(case, world)
    is_joined = recipe.reference == "joined"
    weights = () if recipe.eval else loss_weights(calls, world, is_joined)
    return Calls(calls, world.data_rank, shares_direction=is_joined, loss_weights=weights)


def _facts_of(model: nn.Module | None, case: Case, world: World) -> ModelFacts:
    """The facts of what `build()` returns. Only some ranks may have the model, and rank 0's counts."""
    facts = ModelFacts()
    if model is not None:
        case.check_plan(model)
        block_names = [plain_name(path) for path, _, _ in blocks(model)]
        modules = {plain_name(path): owner.get_submodule(name) for path, owner, name in blocks(model)} | {"": model}
        lines = {name: definition_line(distributed.class_as_built(each).forward) for name, each in modules.items()}  # type: ignore[attr-defined]
        known_lines = {name: line for name, line in lines.items() if line}
        facts = ModelFacts(
            live.ties(model), block_names, known_lines, DoneByCase.of(model), shapes=live.parameter_shapes(model)
        )
    if facts.done_by_case.fsdp_units:
        raise UsageError(
            "build() must return an unsharded model, since that is the reference; shard it in parallelize()"
        )
    facts = world.broadcast(facts)
    return replace(facts, builds_differ=_differs_between_batch_owners(model, world))


def _facts_after_parallelize(facts: ModelFacts, builder: Builder, device: Device) -> tuple[ModelFacts, SliceMap | None]:
    world, layout = builder.world, builder.world.layout

    def parallelize(plain: nn.Module, mesh: DeviceMesh = world.mesh) -> nn.Module:
        plain = device.place(plain)
        with model_code():
            return apply_case(plain, builder.case, mesh, builder.spill)

    model = parallelize(builder.build())
    equalizes = facts.builds_differ and not _differs_between_batch_owners(model, world)
    facts = replace(facts, done_by_case=DoneByCase.of(model), parallelize_equalizes=equalizes)
    if not layout.case_axes:
        return facts, None
    shapes = live.parameter_shapes(model)
    facts = replace(facts, sliced_names=changed_names(shapes, facts.shapes))
    has_slices = any(world.all_gather(bool(facts.sliced_names)))
    if layout.ep > 1:
        before = facts.shapes
        if has_slices and layout.ranks_per_batch > 1:  # Only a mesh without ep tells along which axis they are cut.
            axes = layout.axes | {DP: layout.dp_shard * layout.ep, EP: 1}
            before = live.parameter_shapes(parallelize(builder.build(), device_mesh(axes, world.device.type)))
        named = live.parameter_names(model)
        placed = {name for each, own in named.items() for name in own if EP in axes_of(each, layout.shape)}
        facts = replace(facts, expert_names=changed_names(shapes, before) | placed)
    return facts, find_slices(builder, model, parallelize) if has_slices and not world.is_simulated else None


def _differs_between_batch_owners(model: nn.Module | None, world: World) -> bool:
    checksums = None
    if model is not None and world.owns_batch and world.layout.data_ranks > 1 and not world.is_simulated:
        checksums = tuple(checksum(weight) for weight in distributed.local_weights(model) if not weight.is_meta)
    return len(set(world.all_gather(checksums)) - {None}) > 1


def _precision_policy(recipe: Recipe, facts: ModelFacts, sharding: str | None) -> PrecisionPolicy:
    if facts.done_by_case.fsdp_units:
        own = PrecisionPolicy(facts.done_by_case.fsdp_units)
        if recipe.dtype != "float32" and not own.is_low_precision:
            raise UsageError(
                f"the case shards the model itself, with no mixed precision, so dtype cannot be {recipe.dtype}"
            )
        return own
    if recipe.dtype == "float32":
        return PrecisionPolicy()
    units = {"": MixedPrecision(torch.bfloat16)}
    if is_fsdp(sharding):
        units |= dict.fromkeys(facts.block_names, MixedPrecision(torch.bfloat16, casts_inputs=True))
    return PrecisionPolicy(units, torch.bfloat16)


def _autocast_of(case: Case, device_type: str) -> Autocast:
    with model_code(), warnings.catch_warnings(record=True) as warned, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        stack.enter_context((case.context or contextlib.nullcontext)())
        if torch.is_autocast_enabled(device_type):
            return Autocast(torch.get_autocast_dtype(device_type))
        # Without a GPU, autocast for one only warns.
        was_disabled = any("Disabling" in str(warning.message) for warning in warned)
        return Autocast(is_idle=was_disabled or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))
