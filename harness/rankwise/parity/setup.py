"""What all stages of a check share, and the versions of the model that are made from it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture import live
from rankwise.internals import distributed
from rankwise.internals.distributed import MixedPrecision, default_group, plain_name
from rankwise.internals.modes import BeforeEachFunction, NoRandomness, float64_throughout, widen, without_modes
from rankwise.internals.switches import CallCounts, compile_off, recomputation_off, tf32_off
from rankwise.judge.checksum import checksum
from rankwise.judge.nudge import moved_by_rounding
from rankwise.parity.budget import Budget, GpuBudget, GpuRoom, Room
from rankwise.parity.case import Case
from rankwise.parity.errors import model_code
from rankwise.parity.evidence import Evidence
from rankwise.parity.programs.blocks import blocks
from rankwise.parity.programs.builder import Builder, size_of, size_without_building
from rankwise.parity.programs.calls import Calls, loss_weights, own_calls
from rankwise.parity.programs.devices import Device
from rankwise.parity.programs.model import Context, ModelRun
from rankwise.parity.programs.plain import PlainRun, widen_all_but_parameters
from rankwise.parity.programs.precision import Casts, Lowering, lowered
from rankwise.parity.programs.recipe import DoneByCase, apply_case, apply_recipe
from rankwise.parity.programs.size import Size
from rankwise.parity.programs.targets import device_class
from rankwise.parity.scratch import Scratch
from rankwise.parity.turns import schedule
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage

UNTIED_BY_PLAN = "tensor parallelism broke a tie"


@dataclass(frozen=True)
class Version:
    """Which of the plain model's versions to make. By default, the one in the working dtype."""

    draws: bool = True
    float64: bool = False
    # In place of float64: the working dtype, with every number one rounding error of this dtype away.
    stand_in: torch.dtype | None = None
    # Only float64 can do without mixed precision's casts of the inputs, or of the weights.
    casts: bool = True
    rounds_weights: bool = True


class Setup:
    """Making it is a collective, and so is making any version of the model."""

    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        scratch: Scratch,
        enter: Callable[[Stage, str], None] = lambda stage, where: None,
        announce: Callable[[str], None] = lambda text: None,
        needs_references: bool = True,
    ) -> None:
        self.case, self.recipe, self.scratch, self.world = case, recipe, scratch, scratch.world
        self.home, self.target = Device(self.world.device), device_class(recipe)(self.world.device)
        calls, is_joined = own_calls(case, self.world), recipe.reference == "joined"
        weights = () if recipe.eval else loss_weights(calls, self.world, is_joined)
        self.calls = Calls(calls, self.world.data_rank, is_joined, loss_weights=weights)
        self.turns = schedule(len(self.calls.calls), not recipe.eval, recipe.steps)
        self.casts, self.bypassed = Casts(), CallCounts()
        self.idle_autocast = False
        # Why the references run on the CPU although the ranks have GPUs, if they do.
        self.gpu_shortage: str | None = None

        self.builder = Builder(case, scratch)
        sample = self._first_model(announce, on_gpus=needs_references and self.target.where.type == "cuda")
        facts = self.world.from_rank(0, self._read(sample) if sample is not None else ([], [], DoneByCase()))
        self.ties, block_names, self.done = facts
        self.builds_differ = self._differs_between_leads(sample)
        self.builder.put_back(sample)
        made_equal = False
        if case.parallelize:
            enter("parallel", "building")
            model = self.target.place(self.builder.build())
            with model_code():
                model = apply_case(model, case, self.world.mesh, self.builder.shelf)
            self.done = DoneByCase.of(model)
            made_equal = self.builds_differ and not self._differs_between_leads(model)
            self.world.meet()  # So that a rank that hangs in `parallelize` holds the others in this stage.
            enter("reference", "building")
        self.sharding = self.done.data_parallel or self.world.layout.sharding(recipe)
        # By DDP, or by the case's own broadcast.
        self.takes_first_ranks_weights = made_equal or (self.builds_differ and self.sharding == "ddp")
        self.lowering = self._lowering(block_names)

    def _differs_between_leads(self, model: nn.Module | None) -> bool:
        weights = distributed.local_weights(model) if model is not None and self.world.leads else None
        digests = None if weights is None else tuple(checksum(weight) for weight in weights if not weight.is_meta)
        return len(set(self.world.everyone(digests)) - {None}) > 1

    def _first_model(self, announce: Callable[[str], None], on_gpus: bool) -> nn.Module | None:
        """For a large model, after it is known to fit. It is built for that only if the meta device will not do."""
        world, sample = self.world, None
        if not self.builder.is_large:
            sample = self.builder.build()
            if on_gpus:
                self._fit_to_gpus(world.from_rank(0, size_of(sample)), announce)
            return sample
        room = Room.here(self.scratch.folder)
        size = world.from_rank(0, size_without_building(self.case) if world.is_judge else None)
        if size is None:
            sample = self.builder.on_leads()
            size = world.from_rank(0, size_of(nn.Identity() if sample is None else sample))
        budget = Budget(self.recipe, len(self.calls.calls), len(self.scratch.neighbours), world.device.type != "cpu")
        for theirs in world.everyone(room):
            words = budget.check(size, theirs)
        announce(words)
        if on_gpus:
            self._fit_to_gpus(size, announce)
        return self.builder.on_leads() if sample is None else sample

    def _fit_to_gpus(self, size: Size, announce: Callable[[str], None]) -> None:
        """Refuse a model that is too large for them, and move the references to the CPU if only those are."""
        budget = GpuBudget(self.recipe, size, self.world.everyone(GpuRoom.here(self.world.device)))
        budget.refuse_if_too_small()
        self.gpu_shortage = budget.shortage()
        if self.gpu_shortage:
            self.home = Device(torch.device("cpu"))
            announce(f"the references run on the CPU: {self.gpu_shortage}")

    def _refuse_autocast(self) -> None:
        if torch.is_autocast_enabled("cuda"):
            raise self.cpu_will_not_do("the model uses CUDA's autocast")

    def cpu_will_not_do(self, why: str) -> UsageError:
        return UsageError(f"{self.gpu_shortage}. They cannot run on the CPU either, since {why}; use fewer layers")

    def _read(self, model: nn.Module) -> tuple[list[tuple[str, ...]], list[str], DoneByCase]:
        self.case.check_plan(model)
        done = DoneByCase.of(model)
        if done.fsdp_units:
            raise UsageError(
                "build() must return an unsharded model, since that is the reference; shard it in parallelize()"
            )
        return live.ties(model), [plain_name(path) for path, _, _ in blocks(model)], done

    def _lowering(self, block_names: Sequence[str]) -> Lowering:
        if self.done.fsdp_units:
            own = Lowering(self.done.fsdp_units)
            if self.recipe.dtype != "float32" and not own.is_in_effect:
                raise UsageError(
                    f"the case shards the model itself, with no mixed precision, so dtype cannot be {self.recipe.dtype}"
                )
            return own
        if self.recipe.dtype == "float32":
            return Lowering()
        casts = MixedPrecision(torch.bfloat16, casts_inputs=True)
        units = dict.fromkeys(block_names, casts) if self.is_fsdp else {}
        return Lowering({"": MixedPrecision(torch.bfloat16), **units}, torch.bfloat16)

    @property
    def is_fsdp(self) -> bool:
        return self.sharding in ("fsdp1", "fsdp2")

    def plain(self, version: Version, calls: Calls | None = None, group: Any = None) -> PlainRun | None:
        """On the leads. Its default process group is `group`, or else has one rank for each batch."""
        model = self.builder.on_leads()
        return None if model is None else self.plain_from(model, version, calls, group)

    def plain_from(self, model: nn.Module, version: Version, calls: Calls | None = None, group: Any = None) -> PlainRun:
        model, shelf = self.home.place(model), self.builder.shelf
        if self.done.broadcasts_buffers:
            model.register_forward_pre_hook(_take_first_ranks_buffers)
        if self.takes_first_ranks_weights:
            for parameter in model.parameters():
                dist.broadcast(parameter.data, group=self.world.data_group, group_src=0)
        self.lowering.lower_statistics(model)
        if version.rounds_weights:
            self.lowering.lower_parameters(model, shelf.keep)
        convert: Callable[[torch.Tensor], torch.Tensor] | None = None
        if version.float64:
            convert = widen
            widen_all_but_parameters(model)
        elif version.stand_in:
            convert = functools.partial(moved_by_rounding, low_precision=version.stand_in != torch.float32)
        if version.casts:
            self.lowering.add_casts(model, self.casts.imitate if version.float64 else self.casts.make)

        def convert_input(tensor: torch.Tensor) -> torch.Tensor:
            tensor = lowered(tensor, self.lowering.overall) if version.casts else tensor
            return convert(tensor) if convert else tensor

        contexts: list[Context] = [
            functools.partial(default_group, group or self.world.data_group),
            float64_throughout if version.float64 else self._autocast,
            *_randomness(version.draws),
            functools.partial(compile_off, self.bypassed),
            functools.partial(recomputation_off, self.bypassed),
        ]
        if self.gpu_shortage and not version.float64:
            contexts.append(functools.partial(BeforeEachFunction, self._refuse_autocast))
        return PlainRun(
            model=model,
            calls=calls or self.calls,
            device=self.home,
            shelf=shelf,
            loss=self.case.loss,
            contexts=contexts,
            convert_input=convert_input,
            convert_weight=convert,
        )

    def done_by_case(self) -> DoneByCase:
        """A checkpoint inside a forward shows only once that has run."""
        return replace(self.done, checkpoints=True) if self.bypassed.checkpointed else self.done

    def parallel(self, recipe: Recipe, evidence: Evidence | None, compiles: bool, draws: bool = True) -> ModelRun:
        """The model under the case's `parallelize` and the recipe."""
        case, world, shelf = self.case, self.world, self.builder.shelf
        model = self.target.place(self.builder.build())
        self.lowering.lower_statistics(model)
        if not self.is_fsdp:
            self.lowering.lower_parameters(model, shelf.keep)
        with model_code():
            model = case.after_sharding(apply_case(model, case, world.mesh, shelf))
            if evidence:
                evidence.see_sharding(model)
                if len(live.ties(model)) < len(self.ties):
                    evidence.clues.add(UNTIED_BY_PLAN)
            model = apply_recipe(model, recipe, world, evidence, compiles)
        contexts = [case.context or contextlib.nullcontext, *_randomness(draws)]
        if self.gpu_shortage:  # The CPU has no TF32, so the references could not tell its rounding from a fault.
            contexts.append(tf32_off)
        if not compiles:  # Or what a model compiles by itself would be compared with itself.
            contexts.append(functools.partial(compile_off, self.bypassed))
        elif evidence:
            contexts.append(evidence.watching_graphs)
        shard = case.shard_inputs
        return ModelRun(
            model=model,
            calls=self.calls,
            device=self.target,
            shelf=shelf,
            loss=case.loss,
            contexts=contexts,
            convert_input=functools.partial(lowered, dtype=self.lowering.overall),
            shard_inputs=(lambda call: shard(call, world.mesh)) if shard else None,
            tp_group=world.tensor_mesh.get_group(),
            evidence=evidence,
        )

    @functools.cached_property
    def _autocast(self) -> Context:
        """The autocast that `context()` switches on, without whatever else it does."""
        kind = self.world.device.type
        with model_code(), warnings.catch_warnings(record=True) as warned, contextlib.ExitStack() as stack:
            warnings.simplefilter("always")
            stack.enter_context((self.case.context or contextlib.nullcontext)())
            if torch.is_autocast_enabled(kind):
                return functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
            # Without a GPU, autocast for one only warns.
            disabled = any("Disabling" in str(warning.message) for warning in warned)
            self.idle_autocast = disabled or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        return contextlib.nullcontext


def _randomness(draws: bool) -> list[Context]:
    return [] if draws else [NoRandomness]


def _take_first_ranks_buffers(model: nn.Module, args: Any) -> None:
    with without_modes():
        for buffer in model.buffers():
            dist.broadcast(buffer, group_src=0)
