"""The recorder: it turns what a training process does into events, step by step."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.limit import StepLimit
from rankwise.audit.agent.optimizers import AnyOptimizer, Optimizers, rates_of, state_of, tensors_of
from rankwise.audit.agent.overrides.random_state import RandomStates
from rankwise.audit.agent.overrides.switches import use_own_graph_cache
from rankwise.audit.agent.parameters import Parameter, Parameters, local_of
from rankwise.audit.agent.probes.features import FeatureProbe
from rankwise.audit.agent.probes.fingerprints import sample_checksum
from rankwise.audit.agent.probes.forwards import Forwards
from rankwise.audit.agent.probes.randomness import random_state
from rankwise.audit.agent.probes.taps import TapProbe
from rankwise.audit.agent.saving import wait_for_background_work
from rankwise.audit.agent.steps import StepHooks
from rankwise.audit.agent.weights import Weights
from rankwise.audit.runs import Feature, First, Flow, Resume, Save, Tapped
from rankwise.audit.trace.events import Forward, StepBegan, Stepped, TrainingEnded
from rankwise.internals.data_flow import FlowProbe
from rankwise.internals.distributed import keywords_of_module_call
from rankwise.internals.modes import NoRandomness
from rankwise.records.clues import Clue


@dataclass
class _OptimizerCall:
    """A call of an optimizer that is under way."""

    stepped: list[Parameter]
    event: Stepped
    # It, and those that it calls in turn.
    optimizers: list[AnyOptimizer] = field(default_factory=list)


class Recorder:
    """Writes a training process's events. It is made with the first optimizer, and waits for training to start.

    At the first call of a model with gradients, it finds the models and records their starting weights. From then on,
    each call of an optimizer is one `begin_call`, with the gradients, and one `end_call`, with the new weights. A step
    ends when every optimizer has been called, or one is called again. After its last, the process waits to be ended.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spec = context.spec
        self.optimizers = Optimizers()
        self.parameters = Parameters()
        self.weights = Weights(context, self.parameters)
        self.forwards = Forwards(context, self._around_forward)
        self.features = FeatureProbe(context, self.parameters, self.forwards)
        self.taps = TapProbe(context, self.spec.compiled_only) if isinstance(self.spec, Tapped) else None
        self.flow: FlowProbe | None = None
        self.random_states = RandomStates(context)
        self.limit = StepLimit(context)

        self._alarm: RemovableHandle | None = None
        # The ids of the tensors that this step has not stepped yet, and of those that it has.
        self._waiting: set[int] = set()
        self._stepped: set[int] = set()
        self._known_strays: set[int] = set()
        self._call: _OptimizerCall | None = None
        self._in_eval_mode: frozenset[str] | None = None
        self._older_threads: set[threading.Thread] = set()
        self.hooks = StepHooks(self)
        use_own_graph_cache(context)
        context.process.at_end = self._at_end

    # The start.

    def see_optimizer(self, optimizer: AnyOptimizer) -> None:
        """The models are looked for when one of them is first called for training, since they are ready by then."""
        self.optimizers.add(optimizer)
        self._known_strays.clear()
        self.context.other_draws.start()
        if self._alarm is None:
            self._alarm = register_module_forward_pre_hook(self._before_any_call)

    def _before_any_call(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._starts_training(module):
            torch.compiler.disable(self._start)(module)
            # torch listed this call's hooks before the probe's came, and gives a global hook no keywords.
            self.forwards.enter(module, args, keywords_of_module_call())

    def call_compiled(self, compiled: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Do what the hooks would, from outside a module that `nn.Module.compile` has compiled with its hooks."""
        if self._starts_training(module):
            self._start(module)
        return self.forwards.call(compiled, module, args, kwargs)

    def compile_frame(self, original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        """No hook runs inside compiled code, so training may also start with a compilation."""
        if self._may_start():
            self._start(None)
        self.features.see_compilation(code)
        return original(code, *args, **kwargs)

    def _starts_training(self, module: nn.Module) -> bool:
        return self._may_start() and any(parameter.requires_grad for parameter in module.parameters())

    def _may_start(self) -> bool:
        context = self.context
        is_elsewhere = context.loader.is_inside or context.in_backward or context.is_tracing()
        return bool(self._alarm) and torch.is_grad_enabled() and context.process.is_reporting and not is_elsewhere

    def _start(self, first_called: nn.Module | None, is_late: bool = False) -> None:
        context = self.context
        with context.own_work():
            if self._alarm:
                self._alarm.remove()
                self._alarm = None
                gc.collect()  # An optimizer that was replaced may linger in a cycle.
            self.parameters.discover(context.modules(), self.optimizers.tensors())
            context.roots = [model.root for model in self.parameters.trained_models]
            if not self.limit.steps and (context.roots or is_late):
                self._first_start()
            self.features.switches.keep_tf32_off()
            self.weights.start(self._trained(), is_late)
            for model in self.parameters.models:
                self.forwards.watch(model, first_called)
                if self.taps and model.is_trained:
                    self.taps.attach(model)
                    self.taps.is_on = context.step + 1 >= self.limit.steps
            context.process.update(has_started=True)
        if isinstance(self.spec, Flow) and not self.flow:
            self.flow = FlowProbe({each.names: each.tensor for each in self.parameters.all})
            self.flow.__enter__()  # type: ignore[no-untyped-call]

    def _trained(self) -> set[Parameter]:
        return {each for optimizer in self.optimizers for each in self._held_by(optimizer) if each.is_trainable}

    def _first_start(self) -> None:
        trained = self._trained()
        others = [parameter for parameter in self.parameters.all if parameter not in trained]
        self.limit.start(sum(each.whole_bytes for each in trained), sum(each.whole_bytes for each in others))
        self.context.other_draws.find_generators()
        self._older_threads = set(threading.enumerate())

    # Forward and backward.

    @contextlib.contextmanager
    def _around_forward(self, forward: Forward, inputs: list[torch.Tensor]) -> Iterator[None]:
        if forward.with_gradients:
            if self._in_eval_mode is None:
                self._in_eval_mode = self._modules_in_eval_mode()
            self.random_states.before_forward(forward.module)
        with contextlib.ExitStack() as stack:
            if self.flow:
                stack.enter_context(self.flow.around_forward(inputs))
            if Feature.RANDOMNESS in self.spec.disable:  # Only in here, since the script may draw its data too.
                stack.enter_context(NoRandomness())
            yield

    def _modules_in_eval_mode(self) -> frozenset[str]:
        modules = (pair for model in self.parameters.models for pair in model.modules().items())
        return frozenset(name for name, module in modules if not module.training)

    @contextlib.contextmanager
    def around_backward(self, outputs: Sequence[Any], reaches_parameters: bool) -> Iterator[None]:
        context = self.context
        with context.own_work():
            if not context.activity.losses:
                self.features.see_autograd_graph(outputs)
            if self.flow:
                self.flow.see_loss(outputs)
            if reaches_parameters:
                is_scalar = len(outputs) == 1 and type(outputs[0]) is torch.Tensor and outputs[0].numel() == 1
                context.activity.losses.append(float(outputs[0]) if is_scalar else None)
            before = random_state()
        self.hooks.zeroed.clear()
        context.in_backward = True
        try:
            yield
        finally:
            context.in_backward = False
        if random_state() != before:
            self.features.clues.add(Clue.BACKWARD_DREW)

    # The optimizers' calls. `StepHooks` makes one `begin_call` and one `end_call` of each.

    def next_step(self, optimizer: AnyOptimizer) -> int:
        """The step that a call of this optimizer would belong to."""
        is_again = not self._waiting or not self._stepped.isdisjoint(map(id, tensors_of(optimizer)))
        return self.context.step + is_again

    def follows_a_skip(self, optimizer: AnyOptimizer) -> bool | None:
        """Whether the followed run skipped this call, or None if this run decides for itself."""
        follower = self.weights.follower
        return follower.skips(self.next_step(optimizer), _names(self._held_by(optimizer))) if follower else None

    def begin_call(self, optimizer: AnyOptimizer, skipped: bool = False, overflowed: bool = False) -> None:
        """Record the gradients that an optimizer is about to step on."""
        context = self.context
        is_new_step = self.next_step(optimizer) > context.step
        if is_new_step and self._waiting:
            self._end_step()
        unknown = {id(tensor) for tensor in tensors_of(optimizer) if id(tensor) not in self.parameters.by_id}
        # At the first step, also for a model that has got gradients though no optimizer holds it.
        if self._alarm or not context.step or unknown - self._known_strays:
            self._start(None, is_late=True)
            self._known_strays |= unknown
        with context.own_work():
            if is_new_step:
                self._begin_step()
            tensors = tensors_of(optimizer)
            self._stepped.update(map(id, tensors))
            self._waiting.difference_update(map(id, tensors))
            stepped = [parameter for parameter in self._held_by(optimizer) if parameter.is_trainable]
            strays = [tensor for tensor in tensors if id(tensor) not in self.parameters.by_id]
            event = Stepped(
                context.step,
                activity=context.take_activity(),
                gradients=[] if skipped else self.weights.gradients(stepped),
                strays=sum(tensor.requires_grad or tensor.grad is not None for tensor in strays),
                zeroed=id(optimizer) in self.hooks.zeroed,
                skipped=skipped,
                overflowed=overflowed,
            )
            self._call = _OptimizerCall(stepped, event)
            self.see_inner_call(optimizer)
        context.in_optimizer = True

    def _held_by(self, optimizer: AnyOptimizer) -> list[Parameter]:
        return list(filter(None, (self.parameters.by_id.get(id(tensor)) for tensor in tensors_of(optimizer))))

    def see_inner_call(self, optimizer: AnyOptimizer) -> None:
        """A container's own learning rates may be stale, so those of the optimizers that it calls replace them."""
        if self._call is None:
            return
        rates = rates_of(optimizer)
        named = {name: rates[id(each.stepped)] for each in self._held_by(optimizer) for name in each.names}
        self._call.event = replace(self._call.event, rates={**self._call.event.rates, **named})
        self._call.optimizers.append(optimizer)

    def end_call(self) -> None:
        context = self.context
        call = self._call
        self._call = None
        context.in_optimizer = False
        if call is None:
            return
        with context.own_work():
            event = replace(call.event, at_ns=time.time_ns())
            if not event.skipped:
                weights, updates = self.weights.after_step(call.stepped)
                event = replace(event, weights=weights, updates=updates, state=self._state_checksums(call))
            self.random_states.after_optimizer()
            # With an optimizer in backward, the state is not the script's own at this point.
            if event.activity.losses and not context.in_backward:
                event = replace(event, random_state=random_state())
            context.write(event)
            self.limit.see(event)
            context.process.tick()
        if not self._waiting:
            self._end_step()

    def _state_checksums(self, call: _OptimizerCall) -> dict[tuple[str, str], str]:
        if self.context.process.progress.world_size == 1 or not isinstance(self.spec, First):
            return {}
        return {
            (parameter.names[0], name): sample_checksum(local_of(values))
            for optimizer in call.optimizers
            for parameter in call.stepped
            for name, values in state_of(optimizer, parameter.stepped)
            if not parameter.model.has_fsdp1
        }

    # The steps.

    def _begin_step(self) -> None:
        context = self.context
        context.step += 1
        tensors = self.optimizers.tensors()
        self._waiting = set(map(id, tensors))
        self._stepped = set()
        trained = self._trained()
        with_gradients = [each for each in self.parameters.all if each.has_gradient]
        # A master that gets no gradient does not stand for its parameter.
        held = {each for each in with_gradients if each in trained and each.stepped.grad is not None}
        context.write(
            StepBegan(
                context.step,
                time.time_ns(),
                self.features.read(),
                self.weights.changed_others(trained),
                self._modules_in_eval_mode() if self._in_eval_mode is None else self._in_eval_mode,
                frozenset(name for model in self.parameters.models for name in model.modules()),
                held=_names(held),
                unheld=_names([each for each in with_gradients if each not in held]),
                stale=_names(self.weights.stale(trained)),
                heads=self.weights.heads(trained),
            )
        )
        self._in_eval_mode = None
        self.features.switches.keep_tf32_off()
        is_saved = isinstance(self.spec, Save) and context.step == self.limit.steps
        if is_saved or (isinstance(self.spec, Resume) and context.step == 1):
            context.write(self.weights.state(trained, self.optimizers, self.hooks.scaler))
        if is_saved:
            wait_for_background_work(self._older_threads)
            self._finish()

    def _end_step(self) -> None:
        self._waiting = set()
        with self.context.own_work():
            is_last = self.limit.end_step()
            if self.taps:
                self.taps.is_on = self.context.step + 1 >= self.limit.steps
            if is_last:
                self._finish()

    def _finish(self) -> None:
        self._write_last_events(TrainingEnded(self.features.read(), scouted_for=self.limit.scouted_for))
        self.context.process.done()

    def _at_end(self) -> None:
        context = self.context
        with context.own_work():
            context.process.update(steps=context.step)
            self._write_last_events(TrainingEnded(self.features.read(), context.take_activity(), by_itself=True))

    def _write_last_events(self, finished: TrainingEnded) -> None:
        for probe in (self.flow, self.taps):
            if probe:
                self.context.write(probe.result())
        self.context.write(finished)


def _names(parameters: Iterable[Parameter]) -> frozenset[str]:
    return frozenset(name for parameter in parameters for name in parameter.names)
