"""What a model carries from one call to the next besides its weights, so that a turn can be played again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import own_buffers
from rankwise.parity.turns import Turn


@dataclass(frozen=True)
class _State:
    # Each buffer's owner and name, the buffer, and a copy of its values.
    buffers: dict[tuple[nn.Module, str], tuple[torch.Tensor | None, torch.Tensor | None]]
    # Plain numbers on modules, such as a count of calls.
    numbers: list[tuple[dict[str, Any], str, int | float]]

    @classmethod
    def of(cls, model: nn.Module, earlier: "_State | None") -> "_State":
        buffers = {}
        for module in model.modules():
            for name, buffer in own_buffers(module).items():
                known = earlier.buffers.get((module, name), (None, None))[1] if earlier else None
                buffers[module, name] = buffer, None if buffer is None else _copy(buffer, known)
        stores = [vars(module) for module in model.modules()]
        numbers = [(own, name, value) for own in stores for name, value in own.items() if type(value) in (int, float)]
        return cls(buffers, numbers)

    def restore(self) -> None:
        for (module, name), (buffer, values) in self.buffers.items():
            own_buffers(module)[name] = buffer
            if buffer is not None and values is not None and not _equal(buffer, values):
                with torch.no_grad():
                    (buffer if buffer.shape == values.shape else buffer.resize_(values.shape)).copy_(values)
        for own, name, value in self.numbers:
            own[name] = value


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_plain = type(first) is torch.Tensor and first.layout == torch.strided
    return is_plain and first.dtype == second.dtype and torch.equal(first, second)


def _copy(buffer: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
    """Most large buffers are constants, which need only one copy."""
    return known if known is not None and _equal(buffer, known) else buffer.detach().clone()


class History:
    """The state from which each turn starts."""

    def __init__(self) -> None:
        self._before: dict[int, _State] = {}
        # The number of the turn that the model is ready for.
        self._ready_for: int | None = 0

    def knows(self, turn: Turn) -> bool:
        return turn.number == 0 or turn.number in self._before

    @contextlib.contextmanager
    def at(self, turn: Turn, model: nn.Module) -> Iterator[None]:
        if not self._before:
            self._before[0] = _State.of(model, None)
        if self._ready_for != turn.number:
            self._before[turn.number].restore()
        self._ready_for = None
        yield
        if not turn.round:
            self._ready_for = turn.number + 1
            self._before[turn.number + 1] = _State.of(model, self._before[turn.number])
            if turn.step:  # The weights have changed since, so that turn cannot come again.
                self._before.pop(turn.number - 1, None)
