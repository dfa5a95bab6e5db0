"""Hooks on optimizers, scalers and DeepSpeed, which show the recorder each call of an optimizer once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.audit.agent.optimizers import AnyOptimizer, rates_of, tensors_of
from rankwise.internals import deepspeed, training

if TYPE_CHECKING:
    from rankwise.audit.agent.recorder import Recorder


class StepHooks:
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.context = recorder.context
        # The ids of the optimizers whose `zero_grad` was called since the last backward.
        self.zeroed: set[int] = set()
        self._outermost: Optimizer | None = None
        self._backwards_at_last_step: dict[int, int] = {}
        self._is_ignoring = False
        self._overflowed = False
        self._engines: dict[int, deepspeed.Engine] = {}
        # The numbers of the scaler whose step is under way.
        self.scaler: dict[str, float] = {}
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def zero_grad(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.zeroed.add(id(optimizer))
        original(optimizer, *args, **kwargs)

    @contextlib.contextmanager
    def _ignoring(self) -> Iterator[None]:
        self._is_ignoring = True
        try:
            yield
        finally:
            self._is_ignoring = False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._is_ignoring:
            return None
        if self._outermost is not None:
            self.recorder.see_inner_call(optimizer)
            return None
        if self.context.is_tracing():
            self.context.process.refuse("the optimizer's step is captured in a CUDA graph, where audit cannot see it")
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        backwards = self.context.process.progress.backwards
        has_new_gradients = backwards > self._backwards_at_last_step.get(id(optimizer), 0)
        # An optimizer gets its state from a step on a rate of zero, as in `get_state_dict`, or on gradients of zero.
        gradients = (training.local_tensor(each.grad) for each in tensors_of(optimizer) if each.grad is not None)
        trains = any(rates_of(optimizer).values()) and (backwards or any(each.any() for each in gradients))
        if not (closure or has_new_gradients or trains):
            return None
        self._outermost = optimizer
        if not callable(closure):
            self.recorder.begin_call(optimizer, overflowed=self._overflowed)
            return None
        has_begun = False

        def evaluate() -> Any:
            nonlocal has_begun
            self.context.in_optimizer = False
            loss = closure()
            if not has_begun:
                has_begun = True
                self.recorder.begin_call(optimizer)
            return loss

        return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": evaluate})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is self._outermost:
            self._outermost = None
            self._backwards_at_last_step[id(optimizer)] = self.context.process.progress.backwards
            self.recorder.end_call()

    def scaled_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Gradients near the limit may overflow in one run and not in another, so a rerun skips as the first did."""
        if (flags := training.overflow_flags(scaler, optimizer)) is None:
            return original(scaler, optimizer, *args, **kwargs)
        self.scaler = training.scaler_state(scaler)
        overflowed = any(flag.item() for flag in flags)
        followed = self.recorder.follows_a_skip(optimizer)
        skips = overflowed if followed is None else followed
        for flag in flags:
            flag.fill_(float(skips))
        self._overflowed = overflowed
        with self._as_one_call(optimizer, True, overflowed) if skips else contextlib.nullcontext():
            result = original(scaler, optimizer, *args, **kwargs)
        self._overflowed = False
        return result

    def make_engine(self, original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        with self._ignoring():
            original(engine, *args, **kwargs)
        if deepspeed.partitions(engine):
            self._engines[id(engine)] = deepspeed.Engine(engine)
            self.recorder.see_optimizer(self._engines[id(engine)])

    def engine_step(self, original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        if not (own := self._engines.get(id(engine))):
            return original(engine, *args, **kwargs)
        with self.context.own_work():
            overflowed = not own.prepare_step()
        with self._as_one_call(own, overflowed, overflowed):
            return original(engine, *args, **kwargs)

    @contextlib.contextmanager
    def _as_one_call(self, optimizer: AnyOptimizer, skipped: bool, overflowed: bool) -> Iterator[None]:
        self.recorder.begin_call(optimizer, skipped, overflowed)
        with self._ignoring():
            yield
        self.recorder.end_call()
