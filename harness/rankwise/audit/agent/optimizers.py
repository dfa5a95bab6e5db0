"""The script's optimizers, and what they hold."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise.internals.deepspeed import Engine

AnyOptimizer = Optimizer | Engine


def tensors_of(optimizer: AnyOptimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def rates_of(optimizer: AnyOptimizer) -> dict[int, float]:
    """The learning rate of each tensor, by the tensor's id."""
    groups = optimizer.param_groups
    return {id(tensor): float(group.get("lr") or 0) for group in groups for tensor in group["params"]}


def state_of(optimizer: AnyOptimizer, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Each of the state's tensors and numbers for one parameter, by its name, such as `exp_avg`."""
    state: Mapping[Any, Any] = optimizer.state.get(tensor, {})
    for name, value in state.items():
        if isinstance(value, int | float):
            yield str(name), torch.tensor(float(value))
        elif isinstance(value, torch.Tensor):
            yield str(name), value


class Optimizers:
    """The script's optimizers that are still alive, oldest first."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Optimizer]] = []
        self._engines: list[Engine] = []

    def add(self, optimizer: AnyOptimizer) -> None:
        if isinstance(optimizer, Engine):
            self._engines.append(optimizer)
            self._references = [each for each in self._references if each() is not optimizer.inner]
        else:
            self._references.append(weakref.ref(optimizer))

    def __iter__(self) -> Iterator[AnyOptimizer]:
        alive = [optimizer for reference in self._references if (optimizer := reference())]
        return iter([*alive, *self._engines])

    def tensors(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(tensor for optimizer in self for tensor in tensors_of(optimizer)))
