"""Measure the calls of one version of a model, on one rank."""

import contextlib
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture.source import is_model_file
from rankwise.internals import collectives, distributed
from rankwise.internals.memory_events import bytes_sent, is_profiling
from rankwise.records.mesh import MeshShape
from rankwise.records.usage import PARTS, ModelUsage, Part, Traffic
from rankwise.usage.memory import ASIDE, BLOCK, FORWARD, CpuGauge, CudaGauge, Gauge, bytes_by_address

# A collective's axis, phase and operation.
Kind = tuple[str, str, str]


@dataclass(frozen=True)
class Reading:
    """What a rank has measured, and what may explain an excess."""

    usage: ModelUsage
    saved_by_block: Mapping[str, int]
    # For each operation, the user's lines that issue it.
    lines: Mapping[str, Sequence[str]]


@dataclass
class _Call:
    gauge: Gauge
    phase: str
    counts: Counter[Kind] = field(default_factory=Counter)
    sizes: Counter[Kind] = field(default_factory=Counter)
    outputs: dict[int, int] = field(default_factory=dict)
    at_peak: Counter[Part] = field(default_factory=Counter)
    saved: int = 0
    saved_by_block: Mapping[str, int] = field(default_factory=dict)


class Meter:
    """`call` frames a forward and its backward, and `step` an optimizer's step. `readings` has the results.

    `forward`, `block` and `aside` mark parts of a call, and do nothing outside one.
    """

    def __init__(self, device: torch.device | None, axes: Mapping[str, int], weight_axes: Sequence[str]) -> None:
        """`axes` are those of the mesh, outermost first. An all-gather on `weight_axes` is FSDP's.

        Without a `device` it measures nothing.
        """
        self._device = device
        self._shape = MeshShape(tuple(axes.items()))
        self._weight_axes = weight_axes
        self._calls: dict[int, _Call] = {}
        self._steps: list[_Call] = []
        self._current: _Call | None = None
        self._is_aside = False
        self._optimizer_bytes = 0
        self._lines: dict[str, dict[str, None]] = defaultdict(dict)
        self._axis_names: dict[str, str] = {}

    @contextlib.contextmanager
    def call(self, model: nn.Module, number: int, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
        """Enter it after `zero_grad`. Of the calls with one `number`, only the first is measured."""
        if not self._can_measure or number in self._calls:
            yield
            return
        before = self._held_by(model) + Counter[Part]({"activations": self._bytes_of(inputs)})
        dropped = self._bytes_of(distributed.fsdp1_flat_gradients(model))
        with self._measuring("forward", dropped) as call, collectives.noting_traced_lines(self._note_line):
            yield
        if not call.gauge.has_reading:
            return
        allocated = call.gauge.read(call.outputs, bytes_by_address(_gradients(model)))
        call.at_peak, call.saved, call.saved_by_block = (
            before + allocated.at_peak,
            allocated.saved,
            allocated.saved_by_block,
        )
        self._calls[number] = call

    @contextlib.contextmanager
    def step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        if not self._can_measure:
            yield
            return
        before = self._held_by(model) + Counter[Part]({"gradients": self._bytes_of(_gradients(model))})
        with self._measuring("step") as call:
            yield
        tensors = (value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value))
        state = self._bytes_of(tensors)
        # The first step allocates the state. The rest is what the optimizer computes with.
        passing = call.gauge.read({}, {}).at_peak.total() - (state - self._optimizer_bytes)
        call.at_peak = before + Counter[Part]({"optimizer state": max(passing, 0)})
        self._optimizer_bytes = state
        self._steps.append(call)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with self._span(FORWARD):
            yield
        if self._current:
            self._current.phase = "backward"

    def see_outputs(self, outputs: Iterable[torch.Tensor]) -> None:
        if self._current:
            self._current.outputs |= bytes_by_address(outputs)

    def block(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._span(BLOCK + name)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Leave out of the readings what rankwise itself computes in the midst of a call."""
        self._is_aside = True
        try:
            with self._span(ASIDE):
                yield
        finally:
            self._is_aside = False

    def readings(self) -> dict[int, Reading]:
        """Each call's reading by its number, with the largest step. In training, each has the optimizer's state."""
        steps = sorted(self._steps, key=lambda step: step.at_peak.total())[-1:]
        lines = {op: list(own) for op, own in self._lines.items()}
        readings = {}
        for number, call in self._calls.items():
            parts = max((each.at_peak for each in (call, *steps)), key=Counter.total)
            parts = parts + Counter[Part]({"optimizer state": self._optimizer_bytes})
            sent = [
                Traffic(*kind, own.counts[kind], size) for own in (call, *steps) for kind, size in own.sizes.items()
            ]
            usage = ModelUsage(parts.total(), call.saved, tuple(sent), {part: parts[part] for part in PARTS})
            readings[number] = Reading(usage, call.saved_by_block, lines)
        return readings

    @property
    def _can_measure(self) -> bool:
        """A process has one profiler, and the user's comes first."""
        return self._device is not None and (self._device.type == "cuda" or not is_profiling())

    def _bytes_of(self, tensors: Iterable[torch.Tensor]) -> int:
        """The bytes of the tensors on the device. An offloaded one takes none of its memory."""
        kind = self._device and self._device.type
        return sum(bytes_by_address(each for each in tensors if each.device.type == kind).values())

    def _held_by(self, model: nn.Module) -> Counter[Part]:
        """What a model holds between calls. DDP keeps buckets as large as the gradients."""
        has_buckets = distributed.data_parallelism_in(model) == "ddp"
        buckets = self._bytes_of(each for each in model.parameters() if has_buckets and each.requires_grad)
        return Counter[Part]({"weights": self._bytes_of([*model.parameters(), *model.buffers()]), "gradients": buckets})

    @contextlib.contextmanager
    def _measuring(self, phase: str, dropped: int = 0) -> Iterator[_Call]:
        on_gpu = self._device and self._device.type == "cuda"
        self._current = call = _Call(CudaGauge(dropped) if on_gpu else CpuGauge(), phase)
        try:
            with call.gauge.watching(), collectives.logger().watching(self._see_collective):
                yield call
        finally:
            self._current = None

    def _span(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._current.gauge.span(name) if self._current else contextlib.nullcontext()

    def _see_collective(
        self, op: str, group: dist.ProcessGroup, sides: Sequence[Sequence[torch.Tensor]]
    ) -> contextlib.AbstractContextManager[None]:
        call = self._current
        assert call
        axis = self._axis_of(group)
        if axis and not self._is_aside:
            call.counts[axis, call.phase, op] += 1
            call.sizes[axis, call.phase, op] += max(sum(map(bytes_sent, side)) for side in sides)
            self._note_line(op, _lines_on_the_stack())
        gathers_weights = op == "all_gather" and set(axis.split(",")) <= set(self._weight_axes)
        return call.gauge.collective([tensor for side in sides for tensor in side], gathers_weights)

    def _note_line(self, op: str, lines: Iterable[tuple[str, int]]) -> None:
        """`lines` are the files and the numbers of a stack, innermost first."""
        if line := next((f"{file}:{number}" for file, number in lines if is_model_file(file)), None):
            self._lines[op][line] = None

    def _axis_of(self, group: Any) -> str:
        """The axes along which the group's ranks differ, as `dp` or `replicate,dp`. A group of one has none."""
        if group.group_name not in self._axis_names:
            spanned = self._shape.axes_spanned_by(dist.get_process_group_ranks(group))
            self._axis_names[group.group_name] = ",".join(spanned)
        return self._axis_names[group.group_name]


IDLE = Meter(None, {}, ())


def _lines_on_the_stack() -> Iterator[tuple[str, int]]:
    """The user's lines up to the model's call. The test around that did not issue the collective."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("parity/runs/model.py"):
            return
        yield frame.f_code.co_filename, number


def _gradients(model: nn.Module) -> Iterator[torch.Tensor]:
    return (parameter.grad for parameter in model.parameters() if parameter.grad is not None)
