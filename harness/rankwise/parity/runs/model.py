"""Run one version of the model on one rank's calls, and read what it gives."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.capture import live
from rankwise.capture.slices import SliceMap
from rankwise.capture.source import is_model_file
from rankwise.internals import distributed
from rankwise.internals.autograd import noting_forward_lines
from rankwise.internals.distributed import full_tensor, snapshot
from rankwise.internals.trees import copy_with, leaves, tensors
from rankwise.judge.checksum import checksum
from rankwise.judge.nudge import nudged
from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.case import Call, seed_all, split_call
from rankwise.parity.errors import model_code
from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.iterations import Iteration
from rankwise.parity.runs import writes
from rankwise.parity.runs.calls import Calls
from rankwise.parity.runs.devices import Device
from rankwise.parity.runs.state import StateHistory
from rankwise.parity.storage.spill import TensorSpill
from rankwise.records.clues import Clue
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind
from rankwise.usage.meter import IDLE, Meter

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class PreparedCall(NamedTuple):
    """One version's own copy of a call: before the case's `shard_inputs`, and as the model gets it."""

    whole: Call
    as_passed: Call


@dataclass(eq=False, kw_only=True)
class ModelRun:
    """A live model, with all that it needs around its forward and backward."""

    counts_writes: ClassVar[bool] = False

    model: nn.Module
    calls: Calls
    device: Device
    spill: TensorSpill
    loss: Callable[[Any], torch.Tensor] | None
    contexts: list[Context]
    convert_input: Callable[[torch.Tensor], torch.Tensor]
    shard_inputs: Callable[[Call], Call] | None = None
    # The groups whose ranks share a batch.
    sharing_groups: Sequence[Any] = ()
    slices: SliceMap | None = None
    evidence: Evidence | None = None
    objective: float | None = None
    warnings: list[str] = field(default_factory=list)
    history: StateHistory = field(default_factory=StateHistory)
    # What the plain model writes in place. Every version gives these tensors, and notes any other that it changes.
    written: Collection[Key] = ()
    also_changed: set[Key] = field(default_factory=set)

    def run(self, iteration: Iteration) -> list[Shard]:
        """Run an iteration, and give this rank's shards of the outputs, the gradients and the buffers."""
        weights = self._nudged_weights(iteration) if iteration.round else contextlib.nullcontext()
        with self.history.at(iteration, self.model, self._written_weights()), weights:
            call = self.prepare(iteration)
            before = self._marks(call)
            outputs, objective = self.execute(call.as_passed, iteration)
            changed = [key for key, mark in self._marks(call).items() if mark != before.get(key)]
            self.also_changed.update(changed)
            with model_code():
                self.objective = objective.cpu().item()
                shards = [Shard.whole(key, _copied(value)) for key, value in outputs.items()]
                if iteration.training:
                    shards += self._gradients() + self._input_gradients(call)
                shards += writes.values(self.model, _inputs(call.as_passed), self.written)
                return shards + self._unexpected(changed) + live.buffers(self.model)

    @property
    def meter(self) -> Meter:
        return self.evidence.meter if self.evidence else IDLE

    def _written_weights(self) -> list[torch.Tensor]:
        found = writes.writable(self.model, ()).items() if self.written else ()
        return [distributed.unwrapped(each.detach()) for key, each in found if key in self.written]

    def _marks(self, call: PreparedCall) -> dict[Key, object]:
        """Marks of the tensors that must not be written. A rank's slice of an input has no plain one to match."""
        shapes = {name: tensor.shape for name, tensor in _inputs(call.whole)}
        inputs = [(name, tensor) for name, tensor in _inputs(call.as_passed) if tensor.shape == shapes.get(name)]
        others = {key: each for key, each in writes.writable(self.model, inputs).items() if key not in self.written}
        return writes.marks(others, self.counts_writes)

    def _unexpected(self, changed: list[Key]) -> list[Shard]:
        return [Shard(key, "changed") for key in changed]

    def sliced_inputs(self, iteration: Iteration) -> set[Key]:
        """The inputs that the model does not get in their own shapes. A collective."""
        call = self.prepare(iteration)
        shapes = {name: tensor.shape for name, tensor in _inputs(call.as_passed)}
        return {writes.input_key(name) for name, tensor in _inputs(call.whole) if tensor.shape != shapes.get(name)}

    def prepare(self, iteration: Iteration) -> PreparedCall:
        """Put the model into training or evaluation mode, and make its inputs."""
        whole = copy_with(self.calls.at(iteration), lambda each: self.convert_input(each).to(self.device.torch_device))
        with model_code():
            self.model.train(iteration.training)
            as_passed = self.shard_inputs(whole) if self.shard_inputs else whole
            self.device.finish_step()
        for _, tensor in tensors(as_passed):
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.retain_grad()
        if self.evidence:
            self.evidence.cuts.see_inputs(as_passed)
        return PreparedCall(whole, as_passed)

    @contextlib.contextmanager
    def in_contexts(self, training: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            stack.enter_context(torch.set_grad_enabled(training))
            yield

    def assign(self, weights: Iterable[torch.Tensor]) -> None:
        """Overwrite this rank's weights with others, in the order and the layout of `local_weights`."""
        for target, value in zip(distributed.local_weights(self.model), weights, strict=True):
            target.copy_(value.cpu())  # A lazy device would make the two share one buffer.

    def execute(self, call: Call, iteration: Iteration) -> tuple[dict[Key, Value], torch.Tensor]:
        """Run forward and backward, and give the outputs and the objective, still on their device."""
        executions_before = self.device.executions()
        if self.evidence:
            self.evidence.begin_iteration()
        with model_code() as self.warnings:
            self.model.zero_grad()
            if iteration.training:  # Or the new buckets would pass for saved activations.
                distributed.settle_ddp_buckets(self.model)
            measuring = self.meter.call(self.model, iteration.number, (each for _, each in tensors(call)))
            with self.in_contexts(iteration.training), measuring, noting_forward_lines(is_model_file):
                with self.meter.forward():
                    outputs, objective = self._forward(call, iteration)
                runs_backward = objective.requires_grad and iteration.training
                if runs_backward:
                    self._backward(self.calls.weighted(objective, iteration))
            self.device.finish_step()
            if not runs_backward:
                distributed.reshard(self.model)
        if self.evidence and executions_before is not None:
            executions = (self.device.executions() or 0) - executions_before
            self.evidence.device.see_iteration(iteration, executions, self.device.fallbacks())
        return outputs, objective.detach()

    def _forward(self, call: Call, iteration: Iteration) -> tuple[dict[Key, Value], torch.Tensor]:
        """The outputs, and the scalar that backward starts from."""
        args, kwargs = split_call(call)
        seed = iteration.seed(self.calls.data_rank)
        seed_all(seed)
        self.device.seed(seed)
        output = self.model(*args, **kwargs)
        self.meter.see_outputs(each for _, each in tensors(output))
        with self.meter.aside():
            outputs = {Key(TensorKind.OUTPUT, path.lstrip(".")): _as_value(leaf) for path, leaf in leaves(output)}
            if self.loss is None:
                return outputs, self.calls.projection(outputs, iteration)
        loss = _scalar(self.loss(output))
        outputs[Key(TensorKind.LOSS, "")] = loss
        return outputs, loss

    def _backward(self, objective: torch.Tensor) -> None:
        before = self.device.random_state()
        if self.evidence:
            self.evidence.recomputation.in_backward = True
        with self.device.without_autocast():
            objective.backward()
        if self.evidence and self.device.random_state() != before:
            self.evidence.add_clue(Clue.BACKWARD_DREW)

    def _gradients(self) -> list[Shard]:
        return self.placed(live.gradients(live.local_parameters(self.model)))

    def placed(self, shards: list[Shard]) -> list[Shard]:
        """Shards of the weights or of their gradients, as parts of the plain model's."""
        return self.slices.placed(shards) if self.slices else shards

    def _input_gradients(self, call: PreparedCall) -> list[Shard]:
        originals = dict(_inputs(call.whole))
        shards = []
        for name, tensor in _inputs(call.as_passed):
            original = originals.get(name)
            if original is None or not original.requires_grad:
                continue
            gradient = tensor.grad
            if tensor.shape != original.shape and not isinstance(tensor, DTensor) and original.grad is not None:
                # A plain slice: each rank holds the gradient of its own part.
                gradient = original.grad
                for group in self.sharing_groups:
                    if len(self.sharing_groups) == 1 or _differs_within(group, tensor):
                        dist.all_reduce(gradient, group=group)
            shards.append(Shard.whole(Key(TensorKind.INPUT_GRAD, name), _copied(gradient)))
        return shards

    @contextlib.contextmanager
    def _nudged_weights(self, iteration: Iteration) -> Iterator[None]:
        """Nudge the weights within the block. Each version nudges its own, so that a difference between them stays."""
        saved = [self.spill.copy(weight) for weight in distributed.local_weights(self.model)]
        self.assign(nudged(weight, iteration.round, iteration.low_precision) for weight in saved)
        yield
        self.assign(saved)


def _inputs(call: Call) -> Iterator[tuple[str, torch.Tensor]]:
    args, kwargs = split_call(call)
    return ((path.lstrip("."), tensor) for path, tensor in tensors(kwargs or args))


def _differs_within(group: Any, tensor: torch.Tensor) -> bool:
    checksums: list[Any] = [None] * group.size()
    dist.all_gather_object(checksums, checksum(tensor.detach()), group)
    return len(set(checksums)) > 1


def _copied(value: Value) -> Value:
    return snapshot(value) if isinstance(value, torch.Tensor) else value


def _as_value(leaf: Any) -> Value:
    """One leaf of the model's output, in a form that the judge takes."""
    if isinstance(leaf, torch.Tensor):
        return full_tensor(leaf)
    if isinstance(leaf, float | numpy.ndarray | numpy.generic) and numpy.asarray(leaf).dtype.kind in "biufc":
        return torch.from_numpy(numpy.array(leaf))
    return repr(leaf) if isinstance(leaf, int | str | None) else type(leaf).__name__


def _scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UsageError(f"loss() must return a scalar tensor, not {found}")
    return full_tensor(loss)
