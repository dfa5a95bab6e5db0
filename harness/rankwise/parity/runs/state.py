"""What a model carries from one call to the next besides its trained weights, so that an iteration can be run again."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import own_buffers
from rankwise.parity.iterations import Iteration


@dataclass(frozen=True)
class _State:
    """A snapshot of a model's buffers and plain numbers."""

    # Each buffer's owner and name, the buffer, and a copy of its values.
    buffers: dict[tuple[nn.Module, str], tuple[torch.Tensor | None, torch.Tensor | None]]
    # Plain numbers on modules, such as a count of calls.
    numbers: list[tuple[dict[str, Any], str, int | float]]
    # This rank's part of each parameter that forward writes, and a copy.
    written: list[tuple[torch.Tensor, torch.Tensor]]

    @classmethod
    def of(cls, model: nn.Module, earlier: "_State | None", written: Sequence[torch.Tensor]) -> "_State":
        buffers = {}
        for module in model.modules():
            for name, buffer in own_buffers(module).items():
                known = earlier.buffers.get((module, name), (None, None))[1] if earlier else None
                buffers[module, name] = buffer, None if buffer is None else _copy(buffer, known)
        stores = [vars(module) for module in model.modules()]
        numbers = [(own, name, value) for own in stores for name, value in own.items() if type(value) in (int, float)]
        return cls(buffers, numbers, [(each, each.clone()) for each in written])

    def restore(self) -> None:
        for (module, name), (buffer, values) in self.buffers.items():
            own_buffers(module)[name] = buffer
            if buffer is not None and values is not None and not _equal(buffer, values):
                with torch.no_grad():
                    if buffer.shape != values.shape:
                        buffer.resize_(values.shape)
                    buffer.copy_(values)
        for own, name, value in self.numbers:
            own[name] = value
        for weight, copy in self.written:
            weight.copy_(copy)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_plain = type(first) is torch.Tensor and first.layout == torch.strided
    return is_plain and first.dtype == second.dtype and torch.equal(first, second)


def _copy(buffer: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
    """A copy of the buffer, or the `known` copy if that is still equal. Most large buffers are constants."""
    return known if known is not None and _equal(buffer, known) else buffer.detach().clone()


class StateHistory:
    """The state from which each iteration starts."""

    def __init__(self) -> None:
        self._before: dict[int, _State] = {}
        # The number of the iteration that the model is ready for.
        self._ready_for: int | None = 0

    def knows(self, iteration: Iteration) -> bool:
        return iteration.number == 0 or iteration.number in self._before

    @contextlib.contextmanager
    def at(self, iteration: Iteration, model: nn.Module, written: Sequence[torch.Tensor]) -> Iterator[None]:
        """Put the model into the state that this iteration starts from, and note the state after the block."""
        if not self._before:
            self._before[0] = _State.of(model, None, written)
        if self._ready_for != iteration.number:
            self._before[iteration.number].restore()
        self._ready_for = None
        yield
        if not iteration.round:
            self._ready_for = iteration.number + 1
            self._before[iteration.number + 1] = _State.of(model, self._before[iteration.number], written)
            if iteration.step:  # The weights have changed since, so that iteration cannot come again.
                self._before.pop(iteration.number - 1, None)
