"""Record each module's output, and its gradient on the way back, in eager and in compiled code alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals.distributed import plain_name, snapshot
from rankwise.parity.judge.piece import Key, Value

# What the taps have seen, in order: (module number, direction) -> value.
_seen: dict[tuple[int, str], torch.Tensor] = {}


# An operator of its own is opaque to the compiler, so it runs in compiled code exactly where it was put.
@torch.library.custom_op("rankwise::tap", mutates_args=())
def _tap(value: torch.Tensor, number: int, direction: str) -> torch.Tensor:
    if (number, direction) not in _seen:  # Recomputation comes by again.
        _seen[number, direction] = snapshot(value)
    return value.clone()


_tap.register_fake(lambda value, number, direction: torch.empty_like(value))
_tap.register_autograd(
    lambda ctx, gradient: (_tap(gradient, ctx.number, "gradient"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "number", inputs[1]),
)


def _tapping(number: int) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        if not isinstance(first, torch.Tensor) or isinstance(first, DTensor) or not first.is_floating_point():
            return output
        tapped = _tap(first, number, "output")
        return (tapped, *output[1:]) if type(output) is tuple else tapped

    return hook


class Taps:
    def __init__(self) -> None:
        self.names: list[str] = []

    def attach(self, model: nn.Module) -> nn.Module:
        """Of a module and its wrappers, the innermost gets the tap."""
        for name, module in {plain_name(name): module for name, module in model.named_modules()}.items():
            if name not in self.names:
                self.names.append(name)
            module.register_forward_hook(_tapping(self.names.index(name)))
        return model

    def record(self, run: Callable[[], object]) -> dict[Key, Value]:
        _seen.clear()
        run()
        return {Key(direction, self.names[number]): value for (number, direction), value in _seen.items()}
