"""Make the versions of the model that a check compares: the plain ones, and those under the recipe."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture import live
from rankwise.internals.distributed import default_group
from rankwise.internals.modes import BeforeEachFunction, NoRandomness, float64_throughout, widen, without_modes
from rankwise.internals.switches import CallCounts, compile_off, recomputation_off, tf32_off
from rankwise.judge.nudge import moved_by_rounding
from rankwise.judge.shard import Key
from rankwise.parity.errors import model_code
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.runs.calls import Calls
from rankwise.parity.runs.model import Context, ModelRun
from rankwise.parity.runs.plain import PlainRun, widen_all_but_parameters
from rankwise.parity.runs.precision import InputCasts, cast_floats
from rankwise.parity.runs.recipe import apply_case, apply_recipe
from rankwise.parity.runs.reference import Reference
from rankwise.parity.setup import Setup
from rankwise.records.clues import Clue
from rankwise.records.recipe import Recipe


@dataclass(frozen=True)
class PlainOptions:
    """Which version of the plain model to make. By default, the one in the working dtype."""

    randomness: bool = True
    float64: bool = False
    # In place of float64: the working dtype, with every number one rounding error of this dtype away.
    stand_in: torch.dtype | None = None
    # Only float64 can do without mixed precision's casts of the inputs, or of the weights.
    casts_inputs: bool = True
    casts_weights: bool = True


class ModelFactory:
    """Makes each version of the model from a new `build()`. Every method is a collective."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        # The model's own calls of compiled functions and of `checkpoint` that were bypassed on this rank.
        self.bypassed = CallCounts()
        self.input_casts = InputCasts()
        # What the plain model writes in place, once the planner has seen that.
        self.written: frozenset[Key] = frozenset()

    def reference(self, options: PlainOptions) -> Reference:
        return Reference(self.setup.scratch, self.plain_on_batch_owners(options))

    def plain_on_batch_owners(
        self, options: PlainOptions, calls: Calls | None = None, group: Any = None
    ) -> PlainRun | None:
        """The plain model on the batch owners, and None on the other ranks."""
        model = self.setup.builder.build_on_batch_owners()
        return None if model is None else self._plain(model, options, calls, group)

    def plain_on_all_ranks(self, options: PlainOptions) -> PlainRun:
        return self._plain(self.setup.builder.build(), options, None, None)

    def parallel(self, recipe: Recipe, evidence: Evidence | None, compiles: bool, randomness: bool = True) -> ModelRun:
        """The model under the case's `parallelize` and the recipe. Without `evidence`, nothing observes it."""
        setup = self.setup
        case, world, policy, spill = setup.case, setup.world, setup.precision_policy, setup.builder.spill
        model = setup.device.place(setup.builder.build())
        policy.cast_statistics(model)
        if not setup.is_fsdp:
            policy.cast_parameters(model, spill.share)
        with model_code():
            model = case.after_sharding(apply_case(model, case, world.mesh, spill))
            if evidence:
                evidence.cuts.see_model(model, setup.facts.sliced_names)
                if len(live.ties(model)) < len(setup.facts.ties):
                    evidence.add_clue(Clue.UNTIED_BY_PLAN)
            model = apply_recipe(model, recipe, world, evidence, compiles, setup.facts.expert_names)
        if setup.slices:
            with model_code():
                weights = live.weights(live.local_parameters(model))
            setup.slices.learn(weights, world.all_gather)
        shard_inputs = case.shard_inputs
        return ModelRun(
            model=model,
            calls=setup.calls,
            device=setup.device,
            spill=spill,
            loss=case.loss,
            contexts=self._parallel_contexts(evidence, compiles, randomness),
            convert_input=functools.partial(cast_floats, dtype=policy.overall),
            shard_inputs=(lambda call: shard_inputs(call, world.mesh)) if shard_inputs else None,
            sharing_groups=world.sharing_groups,
            slices=setup.slices,
            evidence=evidence,
            written=self.written,
        )

    def _parallel_contexts(self, evidence: Evidence | None, compiles: bool, randomness: bool) -> list[Context]:
        contexts: list[Context] = [self.setup.case.context or contextlib.nullcontext]
        if not randomness:
            contexts.append(NoRandomness)
        if self.setup.gpu_shortage:  # The CPU has no TF32, so the references could not tell its rounding from a fault.
            contexts.append(tf32_off)
        if not compiles:  # Or what a model compiles by itself would be compared with itself.
            contexts.append(functools.partial(compile_off, self.bypassed))
        elif evidence and evidence.compilation:
            contexts.append(evidence.compilation.watching_graphs)
        return contexts

    def _plain(self, model: nn.Module, options: PlainOptions, calls: Calls | None, group: Any) -> PlainRun:
        """The plain model. Its default process group is `group`, or else has one rank for each batch."""
        setup = self.setup
        policy, spill = setup.precision_policy, setup.builder.spill
        model = setup.reference_device.place(model)
        if setup.facts.done_by_case.broadcasts_buffers:
            model.register_forward_pre_hook(_take_rank_0_buffers)
        if setup.takes_rank_0_weights:
            for parameter in model.parameters():
                dist.broadcast(parameter.data, group=setup.world.data_group, group_src=0)
        policy.cast_statistics(model)
        if options.casts_weights:
            policy.cast_parameters(model, spill.share)
        convert: Callable[[torch.Tensor], torch.Tensor] | None = None
        if options.float64:
            convert = widen
            widen_all_but_parameters(model)
        elif options.stand_in:
            convert = functools.partial(moved_by_rounding, low_precision=options.stand_in != torch.float32)
        if options.casts_inputs:
            policy.add_casts(model, self.input_casts.emulate if options.float64 else self.input_casts.cast)

        def convert_input(tensor: torch.Tensor) -> torch.Tensor:
            if options.casts_inputs:
                tensor = cast_floats(tensor, policy.overall)
            return convert(tensor) if convert else tensor

        return PlainRun(
            model=model,
            calls=calls or setup.calls,
            device=setup.reference_device,
            spill=spill,
            loss=setup.case.loss,
            contexts=self._plain_contexts(options, group or setup.world.data_group),
            convert_input=convert_input,
            convert_weight=convert,
            written=self.written,
        )

    def _plain_contexts(self, options: PlainOptions, group: Any) -> list[Context]:
        setup = self.setup
        contexts: list[Context] = [functools.partial(default_group, group)]
        if options.float64:
            contexts.append(float64_throughout)
        elif setup.autocast.dtype:
            contexts.append(functools.partial(torch.autocast, setup.world.device.type, setup.autocast.dtype))
        if not options.randomness:
            contexts.append(NoRandomness)
        contexts.append(functools.partial(compile_off, self.bypassed))
        contexts.append(functools.partial(recomputation_off, self.bypassed))
        if setup.gpu_shortage and not options.float64:
            contexts.append(functools.partial(BeforeEachFunction, self._refuse_cuda_autocast))
        return contexts

    def _refuse_cuda_autocast(self) -> None:
        if torch.is_autocast_enabled("cuda"):
            raise self.setup.refusal_of_cpu("the model uses CUDA's autocast")


def _take_rank_0_buffers(model: nn.Module, args: Any) -> None:
    with without_modes():
        for buffer in model.buffers():
            dist.broadcast(buffer, group_src=0)
