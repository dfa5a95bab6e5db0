"""An operator's trial: one sample under one choice of placements, in eager and then compiled."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from rankwise.internals import distributed, dynamo
from rankwise.internals.declines import declining_plain_operands
from rankwise.judge.shard import Key
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.outcome import Outcome
from rankwise.operators.placing import PARTIAL, REPLICATE, Placed, place, placements_of, shard_gradients
from rankwise.operators.single.plain import (
    Function,
    function_of,
    gradients_of,
    loss_terms,
    outputs_of,
    plain_result,
    reference_of,
)
from rankwise.operators.single.sample import Sample, tensor_name
from rankwise.parity.runs.devices import Device
from rankwise.records.findings import TensorKind
from rankwise.records.mesh import MeshShape

_NO_BACKWARD = "gradients, for torch declines the backward"


@dataclass(frozen=True, eq=False)
class OperatorTrial:
    """With dynamic shapes or symbolic integers, a second sample with other sizes or integers follows the first."""

    samples: tuple[Sample, ...]
    placements: tuple[Placed, ...]
    # The outputs' gradients arrive sharded along this dimension. Without one, they arrive placed as the outputs are.
    gradient_dim: int | None = None
    is_dynamic: bool = False
    # Whether it starts on empty sharding caches, so that it owes nothing to the trials before it.
    is_cold: bool = False

    @property
    def size(self) -> tuple[int, ...]:
        return (self.samples[0].elements,)

    @property
    def is_replicated(self) -> bool:
        inputs = {placement for placed in self.placements for placement in placed}
        return inputs == {REPLICATE} and self.gradient_dim is None

    def traits(self, mesh: MeshShape) -> tuple[str, ...]:
        """What is special about the placements. Stored signatures hold these words."""
        found = set() if self.gradient_dim is None else {"a sharded gradient"}
        if self.samples[0].integers:
            found.add("symbolic integers")
        for shape, placed in zip(self.samples[0].shapes, self.placements, strict=True):
            axes = [(ranks, placement) for (_, ranks), placement in zip(mesh.axes, placed, strict=True)]
            for dim, size in enumerate(shape):
                shards = math.prod(ranks for ranks, placement in axes if placement == f"Shard({dim})")
                if shards == 1:
                    continue
                if math.ceil(size / shards) * (shards - 1) >= size:
                    found.add("an empty shard")
                else:
                    found.add("uneven shards" if size % shards else "even shards")
            if PARTIAL in placed:
                found.add("a Partial")
        return tuple(sorted(found)) or ("replicas",)

    def __str__(self) -> str:
        inputs = []
        for number, placed in enumerate(self.placements):
            shapes = " then ".join(str(list(sample.shapes[number])) for sample in self.samples)
            inputs.append(f"{tensor_name(number)}: {shapes} {' '.join(placed)}")
        for name in self.samples[0].integers:
            inputs.append(f"{name}: {' then '.join(str(sample.integers[name]) for sample in self.samples)}")
        if self.gradient_dim is not None:
            inputs.append(f"the gradient: Shard({self.gradient_dim})")
        return f"{self.samples[0].call} with {'; '.join(inputs)}"

    def until(self, failure: Outcome) -> "OperatorTrial":
        return self

    def simpler(self) -> Iterator[tuple[Hashable, "OperatorTrial"]]:
        """The operator may refuse some of these. Each may be tried again after any gain."""
        return ((trial, trial) for trial in replace(self, is_cold=True)._simpler())

    def _simpler(self) -> Iterator["OperatorTrial"]:
        for number, placed in enumerate(self.placements):
            for axis in (axis for axis, placement in enumerate(placed) if placement != REPLICATE):
                own = (*placed[:axis], REPLICATE, *placed[axis + 1 :])
                yield replace(self, placements=(*self.placements[:number], own, *self.placements[number + 1 :]))
        if len(self.samples) == 1:
            for size, smaller in itertools.product(self.samples[0].sizes, (2, 3, 4)):
                if smaller < size:
                    yield replace(self, samples=(self.samples[0].resized({size: smaller}),))

    def inputs(self, sample: Sample, mesh: DeviceMesh) -> list[DTensor]:
        pairs = zip(sample.tensors, self.placements, strict=True)
        return [place(tensor, mesh, placements_of(placed)) for tensor, placed in pairs]

    def run(self, runner: TrialRunner) -> Outcome:
        if self.is_cold:
            distributed.clear_sharding_cache()
        eager = self._eager(runner)
        if eager.kind != "pass" or not runner.compiles:
            return eager
        compiled = self._compiled(runner)
        if compiled.kind == "error" and not compiled.needs_new_ranks and _NO_BACKWARD in eager.unjudged:
            # The compiler traces the backward along with the forward. Only an error that goes with it is excused.
            with torch.no_grad():
                forward_alone = self._compiled(runner)
            return forward_alone if forward_alone.is_fault else replace(compiled, kind="unsupported")
        return replace(compiled, ran_backward=compiled.ran_backward or eager.ran_backward)

    def _with_randomness(self) -> "OperatorTrial":
        return replace(self, samples=tuple(sample.with_randomness() for sample in self.samples))

    def _eager(self, runner: TrialRunner) -> Outcome:
        outcome = self._calls(runner, function_of(self.samples[0]))
        if outcome.kind != "error" or outcome.needs_new_ranks:
            return outcome
        # An operator that mixes plain tensors with DTensors is unsupported, whatever error comes of that.
        trial = self._with_randomness()  # The mode that switches randomness off would hide the operators.
        with declining_plain_operands() as declined:
            again = trial._calls(runner, function_of(trial.samples[0]))
        if all(runner.all_gather(bool(declined))):
            return again
        return replace(outcome, needs_new_ranks=again.needs_new_ranks)

    def _compiled(self, runner: TrialRunner) -> Outcome:
        trial = self._with_randomness()  # The compiler does not run under the mode that switches randomness off.
        sample, backend = trial.samples[0], runner.options.backend or ""

        def launch() -> Outcome:
            function = torch.compile(function_of(sample), backend=backend, dynamic=self.is_dynamic, fullgraph=True)
            with dynamo.symbolic_arguments(sample.integers) if sample.integers else contextlib.nullcontext():
                return trial._calls(runner, function)

        return runner.compiled(launch, with_second_launch=False)

    def _calls(self, runner: TrialRunner, function: Function) -> Outcome:
        calls = []
        for number, sample in enumerate(self.samples):
            calls.append(outcome := self._call(runner, function, sample))
            if outcome.kind != "pass":
                is_second = number and outcome.where
                return replace(outcome, where=f"{outcome.where} at the second size") if is_second else outcome
        unjudged = tuple(dict.fromkeys(what for call in calls for what in call.unjudged))
        return Outcome("pass", runner.stage, unjudged=unjudged, ran_backward=any(call.ran_backward for call in calls))

    def _call(self, runner: TrialRunner, function: Function, sample: Sample) -> Outcome:
        """Run one sample, forward and backward."""
        device = runner.device
        try:
            with torch.enable_grad():  # The result is cached.
                expected = plain_result(sample, device)
        except RuntimeError:
            # A sample that needs a GPU is not tried on the CPU first, and a reduced one may have a bad index.
            if not Device(device).is_lost():
                raise
            return Outcome("unsupported", message="the plain operator fails on the device", needs_new_ranks=True)
        if expected is None:
            return Outcome("unsupported", message="the plain operator refuses this sample")
        inputs = self.inputs(sample, runner.mesh)
        outputs: dict[Key, Any] = {}

        def forward() -> Mapping[Key, Any]:
            for key, value in outputs_of(function(*inputs, *sample.integers.values())).items():
                outputs[key] = distributed.reduce_masked_partial(value)
            given = {Key(TensorKind.BUFFER, tensor_name(index)): tensor for index, tensor in enumerate(inputs)}
            changed_in_place = {key: tensor for key, tensor in given.items() if key in expected.forward}
            return outputs | changed_in_place

        def backward() -> Mapping[Key, Any]:
            shard_gradients(outputs.values(), self.gradient_dim)
            terms = [distributed.full_tensor(term) for term in loss_terms(outputs, expected.not_in_loss)]
            return gradients_of(terms, inputs)

        reference = reference_of(sample, device, is_backward=False)
        passes = [runner.judge(forward, reference)]
        if passes[0].kind != "pass":
            return replace(passes[0], where="forward", random_outputs=expected.random_outputs)
        # The sample is wrong, or the operator is: nothing shows that the gradients are right.
        if expected.backward_error:
            return Outcome("unsupported", message=f"the plain backward raises {expected.backward_error}")
        unjudged = ["values that are random or undefined"] if reference.shape_only else []
        if expected.backward and torch.is_grad_enabled():
            passes.append(runner.judge(backward, reference_of(sample, device, is_backward=True), is_call=False))
            if passes[1].is_fault:
                return replace(passes[1], where="backward", in_backward=True, random_outputs=expected.random_outputs)
            if passes[1].kind == "unsupported":
                unjudged.append(_NO_BACKWARD)
        if any(each.needed_noise for each in passes):
            unjudged.append("values that hang on a tie")
        ran_backward = [each.kind for each in passes] == ["pass", "pass"]
        return Outcome("pass", runner.stage, unjudged=tuple(unjudged), ran_backward=ran_backward)
