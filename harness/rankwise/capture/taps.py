"""Taps: hooks that record each module's output, and its gradient on the way back, also in compiled code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from rankwise.internals.distributed import plain_name, snapshot, without_ddp
from rankwise.judge.shard import Key, Value
from rankwise.records.findings import TensorKind

# What the taps have seen, in order, by the module's number and whether it is a gradient. An operator takes only plain
# arguments, so this is global, and a process can use one `Taps` at a time.
_seen: dict[tuple[int, bool], torch.Tensor] = {}


# A custom operator is opaque to the compiler, so it runs in compiled code exactly where it was put.
@torch.library.custom_op("rankwise::tap", mutates_args=())
def _tap(value: torch.Tensor, number: int, is_gradient: bool) -> torch.Tensor:
    if (number, is_gradient) not in _seen:  # Recomputation comes by again.
        _seen[number, is_gradient] = snapshot(value)
    return value.clone()


def _remember_number(ctx: Any, inputs: tuple[torch.Tensor, int, bool], output: torch.Tensor) -> None:
    ctx.number = inputs[1]


def _tap_gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return _tap(gradient, ctx.number, True), None, None


_tap.register_fake(lambda value, number, is_gradient: torch.empty_like(value))
_tap.register_autograd(_tap_gradient, setup_context=_remember_number)


def _forward_hook(number: int) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        if not isinstance(first, torch.Tensor) or isinstance(first, DTensor) or not first.is_floating_point():
            return output
        tapped = _tap(first, number, False)
        return (tapped, *output[1:]) if type(output) is tuple else tapped

    return hook


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by their names in the plain model. Of a module and its wrappers, it gives the innermost."""
    return {plain_name(name): module for name, module in without_ddp(model).named_modules()}


class Taps:
    """Taps on the modules of one model, or of several versions of it. Each records its module's first call."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._handles: list[RemovableHandle] = []

    def attach(self, model: nn.Module, prefix: str = "") -> nn.Module:
        """Tap every module. Do it after tensor parallelism has added its own hooks, and before the first call."""
        for name, module in plain_modules(model).items():
            number = self._numbers.setdefault(f"{prefix}.{name}".strip("."), len(self._numbers))
            self._handles.append(module.register_forward_hook(_forward_hook(number)))
        return model

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def take(self) -> dict[Key, Value]:
        """What was recorded since the last time, in the order of execution."""
        names = list(self._numbers)
        taken: dict[Key, Value] = {}
        for (number, is_gradient), value in _seen.items():
            taken[Key(TensorKind.OUTPUT_GRAD if is_gradient else TensorKind.OUTPUT, names[number])] = value
        _seen.clear()
        return taken

    def record(self, run: Callable[[], object]) -> dict[Key, Value]:
        """What the taps see while `run` runs."""
        _seen.clear()
        run()
        return self.take()
