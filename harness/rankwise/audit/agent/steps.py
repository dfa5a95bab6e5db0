"""Hooks on optimizers, scalers and DeepSpeed, which show the recorder each call of an optimizer once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.audit.agent import deepspeed
from rankwise.audit.agent.context import Context
from rankwise.audit.agent.optimizers import AnyOptimizer, rates_of
from rankwise.audit.agent.overrides.scaler import watch_scalers
from rankwise.internals.patching import wrap


class Listener(Protocol):
    context: Context

    def see_optimizer(self, optimizer: AnyOptimizer) -> None: ...
    def follows_a_skip(self, optimizer: AnyOptimizer) -> bool | None: ...
    def begin_call(self, optimizer: AnyOptimizer, skipped: bool = False, overflowed: bool = False) -> None: ...
    def see_inner_call(self, optimizer: AnyOptimizer) -> None: ...
    def end_call(self) -> None: ...


class StepHooks:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.context = listener.context
        # The ids of the optimizers whose `zero_grad` was called since the last backward.
        self.zeroed: set[int] = set()
        self._outermost: Optimizer | None = None
        self._backwards_at_last_step: dict[int, int] = {}
        self._is_ignoring = False
        self._overflowed = False
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        wrap(Optimizer, "zero_grad", self._zero_grad)
        watch_scalers(self._around_scaled_step)
        deepspeed.watch_engines(self._ignoring, listener.see_optimizer, self._around_engine_step)

    def _zero_grad(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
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
            self.listener.see_inner_call(optimizer)
            return None
        if self.context.is_tracing():
            self.context.process.refuse("the optimizer's step is captured in a CUDA graph, where audit cannot see it")
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        backwards = self.context.process.progress.backwards
        has_new_gradients = backwards > self._backwards_at_last_step.get(id(optimizer), 0)
        # `get_state_dict` makes an optimizer without state take such a step, to give it one.
        if not (closure or has_new_gradients or any(rates_of(optimizer).values())):
            return None
        self._outermost = optimizer
        if not callable(closure):
            self.listener.begin_call(optimizer, overflowed=self._overflowed)
            return None
        has_begun = False

        def evaluate() -> Any:
            nonlocal has_begun
            self.context.in_optimizer = False
            loss = closure()
            if not has_begun:
                has_begun = True
                self.listener.begin_call(optimizer)
            return loss

        return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": evaluate})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer is self._outermost:
            self._outermost = None
            self._backwards_at_last_step[id(optimizer)] = self.context.process.progress.backwards
            self.listener.end_call()

    @contextlib.contextmanager
    def _around_scaled_step(self, optimizer: Optimizer, overflowed: bool) -> Iterator[bool]:
        """Gradients near the limit may overflow in one run and not in another, so a rerun skips as the first did."""
        followed = self.listener.follows_a_skip(optimizer)
        if overflowed if followed is None else followed:
            self.listener.begin_call(optimizer, skipped=True, overflowed=overflowed)
            with self._ignoring():
                yield True
            self.listener.end_call()
        else:
            self._overflowed = overflowed
            yield False
            self._overflowed = False

    @contextlib.contextmanager
    def _around_engine_step(self, engine: deepspeed.Engine) -> Iterator[None]:
        with self.context.own_work():
            overflowed = not engine.prepare_step()
        self.listener.begin_call(engine, skipped=overflowed, overflowed=overflowed)
        with self._ignoring():
            yield
        self.listener.end_call()
