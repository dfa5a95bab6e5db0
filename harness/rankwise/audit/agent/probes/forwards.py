"""Record each call of a model from outside: its rows, whether it draws, and without gradients its output."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.models import Model
from rankwise.audit.agent.probes.fingerprints import MIXER, content_fingerprint, projections, row_fingerprints
from rankwise.audit.agent.probes.randomness import random_state
from rankwise.audit.trace.events import TORCH, Argument, Forward, RandomState
from rankwise.audit.trace.store import Store
from rankwise.internals import training
from rankwise.internals.trees import tensors

# Between two steps. A long evaluation shows nothing more after so many batches.
_MAX_EVALUATION_FORWARDS = 256
_MAX_ARGUMENTS = 16
# Fingerprints stay in the trace when a run's large tensors are released.
_IN_MEMORY = Store()

# Entered around each recorded call, with its tensor arguments.
AroundForward = Callable[[Forward, list[torch.Tensor]], contextlib.AbstractContextManager[None]]


def plain_tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """This rank's part of each tensor that has values of the usual kind."""
    for path, tensor in tensors(value):
        local = training.local_tensor(tensor)
        is_dense = local.layout == torch.strided and not local.is_nested and not local.is_meta
        # A wrapper subclass, such as a pending collective, has no memory of its own.
        if is_dense and local.numel() and type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            yield path, local


def named_arguments(args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    named = {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
    return {f"{name}{path}": tensor for name, value in named.items() for path, tensor in plain_tensors(value)}


class Forwards:
    def __init__(self, context: Context, around: AroundForward) -> None:
        self.context = context
        self.around = around
        self.drew = False
        # The tensors that the latest call got.
        self.inputs: list[torch.Tensor] = []
        self._names: dict[nn.Module, str] = {}
        # Those of a teacher or a moving average. Their calls count as evaluation, with gradients or without.
        self._untrained: set[nn.Module] = set()
        # The passes that fed the latest call with gradients, and the latest without.
        self._passes: dict[bool, tuple[int, ...]] = {True: (), False: ()}
        # Of the call that is running.
        self._call: tuple[nn.Module, Forward, RandomState, contextlib.ExitStack] | None = None
        self._is_outside = False
        self._begin = torch.compiler.disable(self._record_inputs)
        self._end = torch.compiler.disable(self._record_outputs)

    def watch(self, model: Model, first_called: nn.Module | None) -> None:
        """Hook the model inside and outside its wrappers. One that is entered through its parts gets those hooked."""
        names = {module: name for _, name, module in model.walk()}
        outer = [module for module, name in names.items() if name == model.prefix]
        self._untrained.update(() if model.is_trained else names)
        is_lightning = hasattr(outer[-1], "training_step")
        entries = outer[-1:] if is_lightning else outer
        if is_lightning or not model.is_trained or (first_called in names and first_called not in outer):
            entries += [module for module in (first_called, *outer[-1].children()) if module in names]
        for module in entries:
            if module is not None and module not in self._names and not (is_lightning and module in outer[:-1]):
                self._names[module] = names[module]
                module.register_forward_pre_hook(self.enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # Under DDP, Lightning passes its whole step off as the forward, which it does not in one process.
        is_whole_step = hasattr(module, "training_step") and "forward" in vars(module)
        if module in self._names and not (self._call or is_whole_step or self.context.in_backward):
            self._begin(module, args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._call and self._call[0] is module and not self._is_outside:
            self._end(output)

    def call(self, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Record from outside a function that runs the module's hooks, or has compiled them."""
        if self._call:
            return function(*args, **kwargs)
        self.enter(module, args, kwargs)
        self._is_outside = self._call is not None
        output = None
        try:
            output = function(*args, **kwargs)
        finally:
            if self._is_outside:
                self._is_outside = False
                self._end(output)
        return output

    def _record_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        context = self.context
        if context.is_tracing() or not context.process.is_reporting:
            return
        is_trained = module not in self._untrained
        with_gradients = torch.is_grad_enabled() and is_trained
        with context.own_work():
            arguments = named_arguments(args, kwargs)
            if is_trained:
                self._see_passes(with_gradients)
            forward = self._describe(self._names[module], with_gradients, arguments)
            context.process.tick()
        self.inputs = list(arguments.values())
        stack = contextlib.ExitStack()
        stack.enter_context(context.other_draws.accounted_for((TORCH,)))
        stack.enter_context(self.around(forward, self.inputs))
        self._call = module, forward, random_state(), stack
        context.in_forward = True

    def _see_passes(self, with_gradients: bool) -> None:
        context = self.context
        if context.fresh_passes:
            self._passes[with_gradients] = tuple(dict.fromkeys(context.fresh_passes))
            context.fresh_passes.clear()
        for number in self._passes[with_gradients]:
            context.pass_trains[number] = with_gradients or context.pass_trains.get(number, False)

    def _describe(self, name: str, with_gradients: bool, arguments: dict[str, torch.Tensor]) -> Forward:
        context = self.context
        forward = Forward(name, with_gradients, passes=self._passes[with_gradients], indices=context.latest_indices)
        if not with_gradients and len(context.activity.forwards) >= _MAX_EVALUATION_FORWARDS:
            return forward

        # A tensor that needs a gradient is another module's output.
        data = [(path, tensor.detach()) for path, tensor in arguments.items() if not tensor.requires_grad]
        described = {}
        combined = None
        for path, tensor in data[: _MAX_ARGUMENTS if with_gradients else None]:
            rows = row_fingerprints(torch.atleast_1d(tensor))
            width = tensor.numel() // len(rows)
            if not with_gradients:
                rows += width  # With other padding, a row has another output.
            has_nan = tensor.is_floating_point() and bool(tensor.float().max().isnan())
            described[path] = Argument(_IN_MEMORY.put(rows), content_fingerprint(tensor), has_nan, width)
            if combined is None:
                combined = rows if tensor.ndim else None
            elif len(rows) == len(combined):
                combined = combined * MIXER + rows
        rows_stored = None if combined is None else _IN_MEMORY.put(combined)
        return replace(forward, arguments=described if with_gradients else {}, rows=rows_stored)

    def _record_outputs(self, output: Any) -> None:
        assert self._call
        context = self.context
        _, forward, state, stack = self._call
        self._call = None
        context.in_forward = False
        stack.close()
        with context.own_work():
            if random_state() != state:
                self.drew = True
                forward = replace(forward, random_state=state)
            if not forward.with_gradients and forward.rows:
                batches = (tensor for _, tensor in plain_tensors(output) if tensor.shape[:1] == forward.rows.shape)
                if (batch := next((each for each in batches if each.is_floating_point()), None)) is not None:
                    flat = batch.detach().reshape(len(batch), -1)
                    forward = replace(forward, outputs=_IN_MEMORY.put(projections(flat)), width=flat.shape[1])
            if forward.with_gradients or forward.rows:
                context.activity.forwards.append(forward)
