"""The reference of `ops`: a sample run on plain tensors, forward and backward."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rankwise.internals.modes import BeforeEachDraw, NoRandomness, Probe
from rankwise.internals.trees import leaves
from rankwise.judge.nudge import with_ties_broken
from rankwise.judge.shard import Key, Value
from rankwise.operators.engine.reference import PlainResults, Values, as_value
from rankwise.operators.single.sample import Sample, tensor_name
from rankwise.parity.case import seed_all
from rankwise.parity.errors import describe_error
from rankwise.parity.runs.devices import Device
from rankwise.records.findings import TensorKind

Function = Callable[..., Any]
# What each prelude has defined in this process.
NAMESPACES: dict[tuple[str, ...], dict[str, Any]] = {}
# A value is random if it changes in any of this many runs with other draws.
_REDRAWS = 32
_NO_DERIVATIVE = re.compile(r"NotImplementedError|not implemented|no autograd formula|not support|not differentiable")


def function_of(sample: Sample) -> Function:
    """The sample's call, as a function of its tensors."""
    if sample.prelude not in NAMESPACES:
        exec("\n".join(sample.prelude), NAMESPACES.setdefault(sample.prelude, {"torch": torch}))
    function: Function = eval(f"lambda {sample.parameters}: {sample.call}", NAMESPACES[sample.prelude])
    return functools.partial(_without_randomness, function) if sample.randomness_off else function


def _without_randomness(function: Function, *inputs: torch.Tensor) -> Any:
    with NoRandomness():
        return function(*inputs)


def outputs_of(result: Any) -> dict[Key, Any]:
    return {Key(TensorKind.OUTPUT, path): leaf for path, leaf in leaves(result)}


def loss_of(outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """A weighted sum of the outputs. The weights all differ, so a gradient that lands in the wrong place shows."""
    reals = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
    sums = [(real.flatten() * torch.arange(real.numel(), device=real.device).cos()).sum() for real in reals]
    return torch.stack([each.double() for each in sums]).sum()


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
class PlainResult:
    """What a sample gives on plain tensors."""

    # The outputs, and the inputs that the call changed.
    forward: Values
    # Empty if the plain operator has no backward here.
    backward: Values
    # Whether the call draws random numbers, and the values that depend on those.
    draws: bool
    random: frozenset[Key]
    # The random outputs that backward does not start from, so that the others' gradients can be compared.
    not_in_loss: frozenset[Key]
    backward_error: str | None = None

    @property
    def random_outputs(self) -> tuple[int, ...]:
        """Their positions."""
        keys = [key for key in self.forward if key.kind == TensorKind.OUTPUT]
        return tuple(number for number, key in enumerate(keys) if key in self.random)


@dataclass(frozen=True)
class _Run:
    """One forward on plain tensors."""

    inputs: list[torch.Tensor]
    outputs: dict[Key, Any]
    forward: Values
    # What backward has raised, apart from that there is no derivative.
    backward_errors: list[str] = field(default_factory=list)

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
        except Exception as error:
            if not _NO_DERIVATIVE.search(f"{type(error).__name__}: {error}"):
                self.backward_errors.append(describe_error(error).splitlines()[0])
            return {}
        has_any = any(gradient is not None for gradient in gradients.values())
        return {key: as_value(gradient) for key, gradient in gradients.items()} if has_any else {}


@functools.lru_cache(maxsize=64)
def plain_result(sample: Sample, device: torch.device, nudge: int = 0) -> PlainResult | None:
    """The sample's result, or None if the operator refuses it. A `nudge` of 1 or -1 slightly moves each input."""
    start = [with_ties_broken(tensor.detach(), nudge, number) for number, tensor in enumerate(sample.tensors)]
    if device.type != "cpu" and not sample.needs_gpu and not _is_accepted(sample, start):
        return None
    expected = _plain_result(sample, [tensor.to(device) for tensor in start], device, nudge)
    Device(device).synchronize()  # A kernel's failed assertion must not pass for a refusal, of this and all later ones.
    return expected


def reference_of(sample: Sample, device: torch.device, is_backward: bool) -> PlainResults:
    """The plain results of one pass of a sample. Their noise comes from inputs that are nudged both ways."""

    def values(nudge: int) -> Values:
        with torch.enable_grad():  # The result is cached.
            result = plain_result(sample, device, nudge)
        return {} if result is None else result.backward if is_backward else result.forward

    def noisy() -> Values:
        ways = values(1), values(-1)
        return {key: _farthest(value, [way.get(key, value) for way in ways]) for key, value in expected.items()}

    with torch.enable_grad():
        result = plain_result(sample, device)
    assert result
    expected = result.backward if is_backward else result.forward
    shape_only = result.random if sample.has_defined_values else frozenset(result.forward | result.backward)
    return PlainResults(expected, noisy, shape_only)


def _farthest(value: Value, others: list[Value]) -> Value:
    if not isinstance(value, torch.Tensor):
        return value

    def distance(other: torch.Tensor) -> float:
        difference = other.to(torch.complex128) - value.to(torch.complex128)
        return float(difference.abs().nan_to_num(0, 0).sum())

    comparable = (other for other in others if isinstance(other, torch.Tensor) and other.shape == value.shape)
    return max(comparable, key=distance, default=value)


def _is_accepted(sample: Sample, start: Sequence[torch.Tensor]) -> bool:
    """Whether the CPU takes it. There an index out of range raises; on a GPU it ends the CUDA context."""
    try:
        _Run.of(sample, start)
    except Exception:
        return False
    return True


def _plain_result(
    sample: Sample, start: Sequence[torch.Tensor], device: torch.device, nudge: int
) -> PlainResult | None:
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
    if nudge and (unmoved := plain_result(sample, device)):
        return PlainResult(run.forward, run.backward(unmoved.not_in_loss), draws, unmoved.random, unmoved.not_in_loss)
    if not draws:
        result = PlainResult(run.forward, run.backward(frozenset()), draws, frozenset(), frozenset())
    else:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            result = _with_draws(sample, start, run)
    return replace(result, backward_error=next(iter(run.backward_errors), None))


def _with_draws(sample: Sample, start: Sequence[torch.Tensor], run: _Run) -> PlainResult:
    """The result of a call that draws. The seeds are fixed, since every rank must find the same values random."""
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
        return PlainResult(run.forward, backward, True, random.union(backward), frozenset())
    backward = run.backward(random)
    random_gradients = _varying(lambda: redrawn().backward(random), backward)
    return PlainResult(run.forward, backward, True, random | random_gradients, not_in_loss=random)


def _varying(compute: Callable[[], Values], values: Values) -> frozenset[Key]:
    """The keys whose values change from one computation to the next."""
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
