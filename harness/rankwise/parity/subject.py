"""Run one version of the model on one call, and observe it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals import distributed
from rankwise.internals.distributed import plain_name, snapshot, whole
from rankwise.internals.trees import copy_with, leaves, tensors
from rankwise.parity.case import Call, seed_all, split_call
from rankwise.parity.devices import Device
from rankwise.parity.observation import Key, Observation, Turn
from rankwise.parity.watch import Watch
from rankwise.records.errors import UsageError

Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(eq=False)
class Subject:
    model: nn.Module
    device: Device
    loss: Callable[[Any], torch.Tensor] | None
    contexts: list[Context] = field(default_factory=list)
    convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    shard_inputs: Callable[[Call], Call] | None = None
    tp_group: Any = None
    # For a model with no data parallelism of its own: the group over which to average its gradients.
    average_over: Any = None
    watch: Watch | None = None
    objective: float = float("nan")

    @property
    def named(self) -> nn.Module:
        return distributed.without_ddp(self.model)

    def run(self, call: Call, turn: Turn, data_rank: int) -> Observation:
        given, sharded = self.prepare(call, turn)
        observed = self.execute(sharded, turn, data_rank)
        observed = {
            key: snapshot(value) if isinstance(value, torch.Tensor) else value for key, value in observed.items()
        }
        if turn.training:
            if self.average_over:
                _average_gradients(self.model, self.average_over, self.device.where)
            # Last layer first: the first wrong gradient is then the one nearest to the fault.
            for name, gradient in reversed(distributed.full_parameters(self.named, gradients=True).items()):
                observed[Key("grad", name)] = gradient
            observed |= self._input_gradients(given, sharded)
        for name, buffer in self.named.named_buffers(remove_duplicate=False):
            observed[Key("buffer", plain_name(name))] = snapshot(buffer)
        return observed

    def prepare(self, call: Call, turn: Turn) -> tuple[Call, Call]:
        """This subject's own copy of the call, and that copy as the model takes it."""
        self.model.train(turn.training)
        given = copy_with(call, lambda tensor: self.convert(tensor).to(self.device.where))
        sharded = self.shard_inputs(given) if self.shard_inputs else given
        for _, tensor in tensors(sharded):
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.retain_grad()
        self.device.finish_step()
        return given, sharded

    def execute(self, call: Call, turn: Turn, data_rank: int) -> Observation:
        """Forward and backward. Returns the outputs, still on their device."""
        self.model.zero_grad()
        args, kwargs = split_call(call)
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            stack.enter_context(torch.set_grad_enabled(turn.training))
            if self.watch:
                self.watch.begin()
            seed_all(turn.seed(data_rank))
            self.device.seed(turn.seed(data_rank))
            executions = self.device.executions()
            output = self.model(*args, **kwargs)
            outputs: Observation = {Key("output", path.lstrip(".")): _observable(leaf) for path, leaf in leaves(output)}
            if self.loss:
                outputs[Key("loss", "")] = objective = _scalar(self.loss(output))
            else:
                objective = _projection(outputs, turn.cotangent_seed(data_rank))
            if self.watch:
                self.watch.in_backward = True
            if objective.requires_grad and turn.training:
                objective.backward()
        self.device.finish_step()
        if not (objective.requires_grad and turn.training):
            distributed.reshard(self.model)
        if self.watch and executions is not None:
            self.watch.see_device(turn, (self.device.executions() or 0) - executions, self.device.fallbacks())
        self.objective = objective.detach().cpu().item()
        return outputs

    def _input_gradients(self, given: Call, sharded: Call) -> Observation:
        originals = dict(_inputs(given))
        observed: Observation = {}
        for name, tensor in _inputs(sharded):
            original = originals.get(name)
            if original is None or not original.requires_grad:
                continue
            gradient = tensor.grad
            if tensor.shape != original.shape and not isinstance(tensor, DTensor) and original.grad is not None:
                # A plain slice: each tp rank holds the gradient of its own part.
                dist.all_reduce(gradient := original.grad, group=self.tp_group)
            observed[Key("input grad", name)] = None if gradient is None else snapshot(gradient)
        return observed

    def weights(self) -> dict[str, torch.Tensor]:
        named = distributed.full_parameters(self.named, gradients=False)
        return {name: value for name, value in named.items() if value is not None}

    def save_buffers(self) -> Callable[[], None]:
        """Returns a function that puts every buffer back as it is now."""
        saved = [
            (buffers, name, buffer, None if buffer is None else buffer.detach().clone())
            for buffers in map(distributed.own_buffers, self.model.modules())
            for name, buffer in buffers.items()
        ]

        def restore() -> None:
            for buffers, name, buffer, value in saved:
                buffers[name] = buffer
                if buffer is not None and value is not None:
                    buffer.detach().copy_(value)

        return restore


def _inputs(call: Call) -> Iterator[tuple[str, torch.Tensor]]:
    args, kwargs = split_call(call)
    return ((path.lstrip("."), tensor) for path, tensor in tensors(kwargs or args))


def _observable(leaf: Any) -> torch.Tensor | str:
    if isinstance(leaf, torch.Tensor):
        return whole(leaf)
    if isinstance(leaf, float | numpy.ndarray | numpy.generic) and numpy.asarray(leaf).dtype.kind in "biufc":
        return torch.from_numpy(numpy.array(leaf))
    return repr(leaf) if isinstance(leaf, int | str | None) else type(leaf).__name__


def _scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UsageError(f"loss() must return a scalar tensor, not {found}")
    return whole(loss)


def _projection(outputs: Observation, seed: int) -> torch.Tensor:
    """The outputs along a random direction. A plain sum would hide faults, such as any behind a softmax."""
    generator = numpy.random.default_rng(seed)  # Not torch's: these draws are not the model's.
    terms = []
    for _, output in sorted(outputs.items(), key=lambda item: item[0]):
        if isinstance(output, torch.Tensor) and (output.is_floating_point() or output.is_complex()):
            real = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
            # Sixty-fourths are exact in every dtype, so that all versions get the very same cotangent.
            steps = torch.from_numpy(generator.integers(-128, 129, tuple(real.shape), dtype=numpy.int16))
            if real.requires_grad:
                terms.append((real * (steps.to(real.dtype) / 64).to(real.device)).sum())
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def _average_gradients(model: nn.Module, group: Any, device: torch.device) -> None:
    """A gradient stays None only if it is None on every rank."""
    parameters = list(model.parameters())
    present = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32, device=device)
    dist.all_reduce(present, group=group)
    for parameter, count in zip(parameters, present.tolist(), strict=True):
        if count:
            local = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            total = local.to(torch.promote_types(local.dtype, torch.float32), copy=True).contiguous()
            dist.all_reduce(total, group=group)
            parameter.grad = torch.empty_like(parameter).copy_(total / group.size())
