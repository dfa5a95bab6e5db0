"""Have a GradScaler show each step before it takes or skips it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from rankwise.internals.patching import wrap

# It gets the optimizer and whether its gradients have overflowed, and gives whether the step is to be skipped.
AroundStep = Callable[[torch.optim.Optimizer, bool], contextlib.AbstractContextManager[bool]]


def watch_scalers(around_step: AroundStep) -> None:
    def step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled() or scaler._scale is None:
            return original(scaler, optimizer, *args, **kwargs)
        state = scaler._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY:
            scaler.unscale_(optimizer)  # A fused optimizer would do it in its kernel, where nobody sees the result.
        flags = state["found_inf_per_device"].values()
        with around_step(optimizer, any(flag.item() for flag in flags)) as skips:
            for flag in flags:
                flag.fill_(float(skips))
            return original(scaler, optimizer, *args, **kwargs)

    wrap(torch.amp.GradScaler, "step", step)
