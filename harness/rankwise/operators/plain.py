"""The reference: a sample on plain tensors, forward and backward."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.internals.modes import BeforeEachDraw, NoRandomness, Probe
from rankwise.internals.trees import leaves
from rankwise.judge.shard import Key, Value
from rankwise.operators.sample import Sample, tensor_name
from rankwise.parity.case import seed_all
from rankwise.parity.programs.devices import Device
from rankwise.records.findings import TensorKind

Function = Callable[..., Any]
Values = dict[Key, Value]
# What each prelude has defined in this process.
DEFINED: dict[tuple[str, ...], dict[str, Any]] = {}
# A value is random if it changes in any of this many runs with other draws.
_REDRAWS = 32


def function_of(sample: Sample) -> Function:
    if sample.prelude not in DEFINED:
        exec("\n".join(sample.prelude), DEFINED.setdefault(sample.prelude, {"torch": torch}))
    function: Function = eval(f"lambda {sample.parameters}: {sample.call}", DEFINED[sample.prelude])
    return functools.partial(_without_randomness, function) if sample.randomness_off else function


def _without_randomness(function: Function, *inputs: torch.Tensor) -> Any:
    with NoRandomness():
        return function(*inputs)


def outputs_of(result: Any) -> dict[Key, Any]:
    return {Key(TensorKind.OUTPUT, path): leaf for path, leaf in leaves(result)}


def loss_of(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each element gets a weight of its own, so a gradient that lands in the wrong place shows."""
    reals = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
    return torch.stack(
        [(real.flatten() * torch.arange(real.numel(), device=real.device).cos()).sum().double() for real in reals]
    ).sum()


def gradients_of(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> dict[Key, torch.Tensor | None]:
    wanted = {
        Key(TensorKind.INPUT_GRAD, tensor_name(n)): tensor for n, tensor in enumerate(inputs) if tensor.requires_grad
    }
    if not (differentiable := [output for output in outputs if output.requires_grad]):
        return dict.fromkeys(wanted)
    found = torch.autograd.grad(loss_of(differentiable), list(wanted.values()), allow_unused=True)
    return dict(zip(wanted, found, strict=True))


def loss_terms(outputs: Mapping[Key, Any], left_out: frozenset[Key]) -> list[torch.Tensor]:
    return [value for key, value in outputs.items() if isinstance(value, torch.Tensor) and key not in left_out]


@dataclass(frozen=True)
class Expected:
    # The outputs, and the inputs that the call changed.
    forward: Values
    # Empty if the plain operator has no backward here.
    backward: Values
    draws: bool
    # The values that depend on the draws.
    random: frozenset[Key]
    # The random outputs that backward does not start from, so that the others' gradients can be compared.
    not_in_loss: frozenset[Key]


@dataclass(frozen=True)
class _Run:
    """One forward on plain tensors."""

    inputs: list[torch.Tensor]
    outputs: dict[Key, Any]
    forward: Values

    @classmethod
    def of(cls, sample: Sample, start: Sequence[torch.Tensor]) -> "_Run":
        inputs = [t.clone().requires_grad_(own.requires_grad) for t, own in zip(start, sample.tensors, strict=True)]
        outputs = outputs_of(function_of(sample)(*inputs))
        if any(tensor.layout != torch.strided for tensor in loss_terms(outputs, frozenset())):
            raise NotImplementedError("a sparse output has no placement")
        forward = {key: as_value(value) for key, value in outputs.items()}
        for number, (before, after) in enumerate(zip(start, inputs, strict=True)):
            if not _is_same(before, after.detach()):
                forward[Key(TensorKind.BUFFER, tensor_name(number))] = after.detach()
        return cls(inputs, outputs, forward)

    def backward(self, not_in_loss: frozenset[Key]) -> Values:
        try:
            gradients = gradients_of(loss_terms(self.outputs, not_in_loss), self.inputs)
        except Exception:
            return {}
        has_any = any(gradient is not None for gradient in gradients.values())
        return {key: as_value(gradient) for key, gradient in gradients.items()} if has_any else {}


@functools.lru_cache(maxsize=64)
def expected_of(sample: Sample, device: torch.device, nudge: int = 0) -> Expected | None:
    """None if the plain operator refuses the sample. A `nudge` of 1 or -1 moves each input by a rounding error."""
    start = [_nudged(tensor.detach(), nudge, number) for number, tensor in enumerate(sample.tensors)]
    if device.type != "cpu" and not sample.needs_gpu and not _is_accepted(sample, start):
        return None
    expected = _expected_of(sample, [tensor.to(device) for tensor in start], device, nudge)
    Device(device).synchronize()  # A kernel's failed assertion must not pass for a refusal, of this and all later ones.
    return expected


def _is_accepted(sample: Sample, start: Sequence[torch.Tensor]) -> bool:
    """Whether the CPU takes it. There an index out of range raises; on a GPU it ends the CUDA context."""
    try:
        _Run.of(sample, start)
    except Exception:
        return False
    return True


def _expected_of(sample: Sample, start: Sequence[torch.Tensor], device: torch.device, nudge: int) -> Expected | None:
    state = Device(device).random_state()
    try:
        with Probe() as probe:
            function_of(sample)(*(tensor.clone() for tensor in start))
        # Again without the mode, under which some operators take another path.
        run = _Run.of(sample, start)
    except Exception:
        return None
    # No mode sees what a custom operator draws inside.
    draws = probe.draws or state != Device(device).random_state()
    if nudge and (unmoved := expected_of(sample, device)):
        return Expected(run.forward, run.backward(unmoved.not_in_loss), draws, unmoved.random, unmoved.not_in_loss)
    if not draws:
        return Expected(run.forward, run.backward(frozenset()), draws, frozenset(), frozenset())
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return _with_draws(sample, start, run)


def _with_draws(sample: Sample, start: Sequence[torch.Tensor], run: _Run) -> Expected:
    """The seeds are fixed, since every rank must find the same values random."""
    seeds = itertools.count()

    def redrawn() -> _Run:
        seed_all(next(seeds))
        with BeforeEachDraw(lambda: seed_all(next(seeds))):  # The call may set a seed of its own.
            return _Run.of(sample, start)

    random = _varying(lambda: redrawn().forward, run.forward)
    if not random and not sample.randomness_off:
        random = frozenset(run.forward)  # A draw that seldom shows, such as a small dropout's, may be in any of them.
    if not any(output.requires_grad for output in loss_terms(run.outputs, random)):
        backward = run.backward(frozenset())
        return Expected(run.forward, backward, True, random.union(backward), frozenset())
    backward = run.backward(random)
    return Expected(
        run.forward, backward, True, random | _varying(lambda: redrawn().backward(random), backward), random
    )


def _varying(compute: Callable[[], Values], values: Values) -> frozenset[Key]:
    steady = set(values)
    with contextlib.suppress(Exception):
        first = compute()
        for _ in range(_REDRAWS):
            if not steady:
                break
            again = compute()
            steady = {key for key in steady if _is_same(first.get(key), again.get(key))}
        return frozenset(values.keys() - steady)
    return frozenset(values)  # Even whether the call succeeds depends on the draws.


def _is_same(first: Value, second: Value) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.nan_to_num(), second.nan_to_num())
    return type(first) is type(second) and first == second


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
