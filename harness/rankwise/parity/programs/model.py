"""Run one version of the model on one rank's calls, and read what it gives."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.capture import live
from rankwise.capture.source import is_model_file
from rankwise.internals import distributed
from rankwise.internals.autograd import noting_forward_lines
from rankwise.internals.distributed import full_tensor, snapshot
from rankwise.internals.trees import copy_with, leaves, tensors
from rankwise.judge.nudge import nudged
from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.case import Call, seed_all, split_call
from rankwise.parity.errors import model_code
from rankwise.parity.evidence import BACKWARD_DREW, Evidence
from rankwise.parity.programs.calls import Calls
from rankwise.parity.programs.devices import Device
from rankwise.parity.programs.state import History
from rankwise.parity.scratch import Shelf
from rankwise.parity.turns import Turn
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind

Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(eq=False, kw_only=True)
class ModelRun:
    """A program: a live model, with what it needs around its forward and backward."""

    model: nn.Module
    calls: Calls
    device: Device
    shelf: Shelf
    loss: Callable[[Any], torch.Tensor] | None
    contexts: list[Context]
    convert_input: Callable[[torch.Tensor], torch.Tensor]
    shard_inputs: Callable[[Call], Call] | None = None
    tp_group: Any = None
    evidence: Evidence | None = None
    objective: float | None = None
    warnings: list[str] = field(default_factory=list)
    history: History = field(default_factory=History)

    def run(self, turn: Turn) -> list[Shard]:
        with self.history.at(turn, self.model), self._nudged_weights(turn) if turn.round else contextlib.nullcontext():
            given, sharded = self.prepare(turn)
            outputs = self._execute(sharded, turn)
            with model_code():
                shards = [Shard.whole(key, _copied(value)) for key, value in outputs.items()]
                if turn.training:
                    shards += self._gradients() + self._input_gradients(given, sharded)
                return shards + live.buffers(self.model)

    def _gradients(self) -> list[Shard]:
        return live.gradients(live.local_parameters(self.model))

    def prepare(self, turn: Turn) -> tuple[Call, Call]:
        """This version's own copy of the call, and that copy as the model takes it."""
        given = copy_with(self.calls.at(turn), lambda tensor: self.convert_input(tensor).to(self.device.where))
        with model_code():
            self.model.train(turn.training)
            sharded = self.shard_inputs(given) if self.shard_inputs else given
            self.device.finish_step()
        for _, tensor in tensors(sharded):
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.retain_grad()
        if self.evidence:
            self.evidence.see_inputs(sharded)
        return given, sharded

    def _execute(self, call: Call, turn: Turn) -> dict[Key, Value]:
        """Forward and backward. Returns the outputs, still on their device."""
        args, kwargs = split_call(call)
        executions = self.device.executions()
        if self.evidence:
            self.evidence.begin()
        with model_code() as self.warnings:
            self.model.zero_grad()
            with self.surroundings(turn.training), noting_forward_lines(is_model_file):
                seed_all(turn.seed(self.calls.data_rank))
                self.device.seed(turn.seed(self.calls.data_rank))
                output = self.model(*args, **kwargs)
                outputs = {Key(TensorKind.OUTPUT, path.lstrip(".")): _observable(leaf) for path, leaf in leaves(output)}
                if self.loss:
                    outputs[Key(TensorKind.LOSS, "")] = objective = _scalar(self.loss(output))
                else:
                    objective = self.calls.projection(outputs, turn)
                if goes_back := objective.requires_grad and turn.training:
                    self._backward(self.calls.weighted(objective, turn))
            self.device.finish_step()
            if not goes_back:
                distributed.reshard(self.model)
            self.objective = objective.detach().cpu().item()
        if self.evidence and executions is not None:
            self.evidence.see_device(turn, (self.device.executions() or 0) - executions, self.device.fallbacks())
        return outputs

    @contextlib.contextmanager
    def surroundings(self, training: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            stack.enter_context(torch.set_grad_enabled(training))
            yield

    def _backward(self, objective: torch.Tensor) -> None:
        before = self.device.random_state()
        if self.evidence:
            self.evidence.in_backward = True
        with self.device.without_autocast():
            objective.backward()
        if self.evidence and self.device.random_state() != before:
            self.evidence.clues.add(BACKWARD_DREW)

    def _input_gradients(self, given: Call, sharded: Call) -> list[Shard]:
        originals = dict(_inputs(given))
        shards = []
        for name, tensor in _inputs(sharded):
            original = originals.get(name)
            if original is None or not original.requires_grad:
                continue
            gradient = tensor.grad
            if tensor.shape != original.shape and not isinstance(tensor, DTensor) and original.grad is not None:
                # A plain slice: each tp rank holds the gradient of its own part.
                dist.all_reduce(gradient := original.grad, group=self.tp_group)
            shards.append(Shard.whole(Key(TensorKind.INPUT_GRAD, name), _copied(gradient)))
        return shards

    @contextlib.contextmanager
    def _nudged_weights(self, turn: Turn) -> Iterator[None]:
        """Each version nudges its own weights, so that a difference between them survives."""
        saved = [self.shelf.copy(weight) for weight in distributed.local_weights(self.model)]
        self.assign(nudged(weight, turn.round, turn.low_precision) for weight in saved)
        yield
        self.assign(iter(saved))

    def assign(self, weights: Iterator[torch.Tensor]) -> None:
        """In the order and the layout of `local_weights`."""
        for target, value in zip(distributed.local_weights(self.model), weights, strict=True):
            target.copy_(value.cpu())  # A lazy device would make the two share one buffer.


def _inputs(call: Call) -> Iterator[tuple[str, torch.Tensor]]:
    args, kwargs = split_call(call)
    return ((path.lstrip("."), tensor) for path, tensor in tensors(kwargs or args))


def _copied(value: Value) -> Value:
    return snapshot(value) if isinstance(value, torch.Tensor) else value


def _observable(leaf: Any) -> Value:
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
