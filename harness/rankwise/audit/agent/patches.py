"""All that the agent replaces in torch and other libraries. Each replacement gets the original as its first argument.

`install` runs as soon as a process imports torch, before the script can bind any of it. `_install_for_training` runs
with the first optimizer. `process.py` sees to the ways in which Python itself exits.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.draws import draw
from rankwise.audit.agent.loaders import Loaders, note_indices
from rankwise.audit.agent.overrides.epochs import Epochs, shortened_batches, shortened_length
from rankwise.audit.agent.overrides.switches import attention_without_dropout, register_comm_hook
from rankwise.audit.agent.process import Process
from rankwise.audit.limits import MAX_BACKWARDS_WITHOUT_OPTIMIZER, MAX_BACKWARDS_WITHOUT_STEP
from rankwise.audit.runs import Feature
from rankwise.audit.trace.messages import TrainingProgress, messages
from rankwise.internals import deepspeed, training
from rankwise.internals.imports import after_import
from rankwise.internals.patching import wrap

if TYPE_CHECKING:
    from rankwise.audit.agent.recorder import Recorder

_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial")
_DRAWS_LIKE = ("rand_like", "randn_like", "randint_like")
_DRAWS_IN_PLACE = ("uniform_", "normal_", "bernoulli_", "random_", "exponential_")
_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits")


def install(process: Process) -> None:
    context = Context(process)
    # The modules, in the order of their making. A deep copy comes by the second.
    wrap(nn.Module, "__init__", context.make_module)
    wrap(nn.Module, "__setstate__", context.make_module)

    # The rows.
    epochs = Epochs(context)
    if epochs.cut:
        wrap(DataLoader, "__init__", epochs.make_loader)
        wrap(BatchSampler, "__len__", shortened_length)
        wrap(BatchSampler, "__iter__", shortened_batches)
    loaders = Loaders(context, epochs)
    wrap(DataLoader, "__iter__", loaders.iterate)
    wrap(*training.MAKE_ITERATOR, loaders.make_iterator)
    wrap(*training.RESET_ITERATOR, loaders.reset)
    wrap(*training.NEXT_BATCH, loaders.next_batch)
    wrap(*training.FETCH, note_indices)

    # Random numbers.
    training.remember_factories()
    for name in (*_DRAWS, *_DRAWS_LIKE):
        training.tell_torchscript(wrap(torch, name, functools.partial(draw, context, name)))
    for name in _DRAWS_IN_PLACE:
        wrap(torch.Tensor, name, functools.partial(draw, context, name))
    after_import("numpy.random", lambda module: wrap(module, "default_rng", context.other_draws.make_generator))
    if Feature.RANDOMNESS in context.spec.disable:
        training.tell_torchscript(wrap(nn.functional, "scaled_dot_product_attention", attention_without_dropout))

    # The steps. Dynamo knows `backward` and `grad` by their identity, so those must stay themselves.
    steps = _Training(context)
    wrap(torch.optim.Optimizer, "__init__", steps.make_optimizer)
    wrap(nn.Module, "compile", steps.compile_module)
    wrap(*training.BACKWARD, steps.backward)
    wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", functools.partial(register_comm_hook, context))


def _install_for_training(recorder: "Recorder") -> None:
    from torch.distributed.algorithms.model_averaging.averagers import ModelAverager

    from rankwise.internals.fallbacks import COMPILE_FRAME

    def see_deepspeed(module: Any) -> None:
        wrap(module.DeepSpeedEngine, "__init__", recorder.hooks.make_engine)
        wrap(module.DeepSpeedEngine, deepspeed.STEP, recorder.hooks.engine_step)

    wrap(torch.optim.Optimizer, "zero_grad", recorder.hooks.zero_grad)
    wrap(torch.amp.GradScaler, "step", recorder.hooks.scaled_step)
    after_import(deepspeed.MODULE, see_deepspeed)
    wrap(*COMPILE_FRAME, recorder.compile_frame)
    wrap(torch.autocast, "__enter__", recorder.features.enter_autocast)
    wrap(ModelAverager, "__init__", recorder.features.make_averager)
    wrap(*training.from_local(), recorder.features.from_local)
    if recorder.taps and not recorder.taps.compiled_only:
        for name in _LOSSES:
            wrap(nn.functional, name, recorder.taps.see_loss)


class _Training:
    """Makes the recorder with the first optimizer, so that a launcher or a loader's worker never loads it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.process = context.process
        self._backwards_at_last_step = (0, 0)

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from rankwise.audit.agent.recorder import Recorder

        recorder = Recorder(self.context)
        _install_for_training(recorder)
        return recorder

    def make_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self.process.own_work():
            self.process.update(has_optimizer=True)
            self.recorder.see_optimizer(optimizer)

    def compile_module(self, original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        reference = weakref.ref(module)

        def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self.process.progress.has_optimizer or (called := reference()) is None:
                return compiled(*args, **kwargs)
            return self.recorder.call_compiled(compiled, called, args, kwargs)

        wrap(module, training.COMPILED_CALL, call)

    def backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler traces backward too, and reentrant recomputation runs one backward inside another.
        if self.context.is_tracing() or self.context.in_backward or torch.utils.data.get_worker_info():
            return original(tensors, *args, **kwargs)
        with self.process.own_work():
            self.process.update(backwards=self.process.progress.backwards + 1)
            self._stop_if_no_step_comes()
        if not self.process.progress.has_optimizer:
            return original(tensors, *args, **kwargs)
        with self.recorder.around_backward(tensors, reaches_parameters=kwargs.get("accumulate_grad", True)):
            return original(tensors, *args, **kwargs)

    def _stop_if_no_step_comes(self) -> None:
        progress = self.process.progress
        if progress.steps != self._backwards_at_last_step[0]:
            self._backwards_at_last_step = progress.steps, progress.backwards
        backwards = progress.backwards - self._backwards_at_last_step[1]
        if backwards == MAX_BACKWARDS_WITHOUT_OPTIMIZER and not progress.has_optimizer:
            others = messages(self.context.run, TrainingProgress).values()
            if not any(each.has_optimizer for each in others):
                self._refuse(f"ran backward {backwards} times and made no torch optimizer")
        elif backwards == MAX_BACKWARDS_WITHOUT_STEP:
            self._refuse(f"ran backward {backwards} times with no optimizer step")

    def _refuse(self, what: str) -> None:
        self.process.refuse(f"the script {what}, so it was stopped; audit follows the steps of a torch.optim.Optimizer")
