"""The reference: a sample on plain tensors, forward and backward."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.internals.modes import Probe
from rankwise.internals.trees import leaves
from rankwise.operators.sample import Sample, tensor_name
from rankwise.parity.judge.piece import Key, Value

Function = Callable[..., Any]
Values = dict[Key, Value]
# What each prelude has defined in this process.
DEFINED: dict[tuple[str, ...], dict[str, Any]] = {}


def function_of(sample: Sample) -> Function:
    if sample.prelude not in DEFINED:
        exec("\n".join(sample.prelude), DEFINED.setdefault(sample.prelude, {"torch": torch}))
    function: Function = eval(f"lambda {sample.parameters}: {sample.call}", DEFINED[sample.prelude])
    return function


def outputs_of(result: Any) -> dict[Key, Any]:
    return {Key("output", path): leaf for path, leaf in leaves(result)}


def loss_of(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each element gets a weight of its own, so a gradient that lands in the wrong place shows."""
    reals = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
    return torch.stack(
        [(real.flatten() * torch.arange(real.numel(), device=real.device).cos()).sum().double() for real in reals]
    ).sum()


def gradients_of(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> dict[Key, torch.Tensor | None]:
    wanted = {Key("input grad", tensor_name(n)): tensor for n, tensor in enumerate(inputs) if tensor.requires_grad}
    if not (differentiable := [output for output in outputs if output.requires_grad]):
        return dict.fromkeys(wanted)
    found = torch.autograd.grad(loss_of(differentiable), list(wanted.values()), allow_unused=True)
    return dict(zip(wanted, found, strict=True))


@dataclass(frozen=True)
class Expected:
    # The outputs, and the inputs that the call changed.
    forward: Values
    # Empty if the plain operator has no backward here.
    backward: Values
    draws: bool


@functools.lru_cache(maxsize=64)
def expected_of(sample: Sample, device: torch.device, nudge: int = 0) -> Expected | None:
    """None if the plain operator refuses the sample. A `nudge` of 1 or -1 moves each input by a rounding error."""
    start = [_nudged(tensor.detach(), nudge, number).to(device) for number, tensor in enumerate(sample.tensors)]
    inputs = [t.clone().requires_grad_(own.requires_grad) for t, own in zip(start, sample.tensors, strict=True)]
    try:
        with Probe() as probe:
            function_of(sample)(*(tensor.clone() for tensor in start))
        # Again without the mode, under which some operators take another path.
        outputs = outputs_of(function_of(sample)(*inputs))
    except Exception:
        return None
    tensors = [value for value in outputs.values() if isinstance(value, torch.Tensor)]
    if any(tensor.layout != torch.strided for tensor in tensors):
        return None
    forward = {key: as_value(value) for key, value in outputs.items()}
    for number, (before, after) in enumerate(zip(start, inputs, strict=True)):
        if not torch.equal(before.nan_to_num(), after.detach().nan_to_num()):
            forward[Key("buffer", tensor_name(number))] = after.detach()
    try:
        backward: Values = {key: as_value(value) for key, value in gradients_of(tensors, inputs).items()}
    except Exception:
        backward = {}
    return Expected(forward, backward if any(value is not None for value in backward.values()) else {}, probe.draws)


def as_value(value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense()
    if isinstance(value, float | complex):
        return torch.tensor(value)
    return None if value is None else repr(value)


def _nudged(tensor: torch.Tensor, sign: int, seed: int) -> torch.Tensor:
    """The two signs break each tie in opposite ways."""
    if not sign or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    spread = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2 - 1
    return (tensor * (1 + sign * spread * max(1e-11, 2 * torch.finfo(tensor.dtype).eps))).to(tensor.dtype)
