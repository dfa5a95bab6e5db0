"""The evidence for the case's own axes, for recomputation, and for a device that could leave its work to the CPU."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.capture.live import parameter_names
from rankwise.internals.distributed import mesh_ranks
from rankwise.internals.trees import tensors
from rankwise.parity.evidence.unproven import Unproven
from rankwise.parity.iterations import Iteration
from rankwise.parity.layout import TP, Layout
from rankwise.parity.wording import Message
from rankwise.records.mesh import MeshShape


def axes_of(tensor: torch.Tensor, shape: MeshShape) -> set[str]:
    """The axes of the check's mesh on which a tensor is a DTensor, whatever its own mesh calls them."""
    return set(shape.axes_spanned_by(mesh_ranks(tensor.device_mesh))) if isinstance(tensor, DTensor) else set()


class CutEvidence:
    """Evidence that the case uses each of its axes: with DTensors, plain slices, or collectives of its own."""

    def __init__(self, layout: Layout) -> None:
        self._shape = layout.shape
        self._expected = layout.case_axes
        self._used: set[str] = set()
        # How many parameters are cut along those axes, how many of them are plain slices, and how many inputs are.
        self.parameters = self.slices = self.inputs = 0

    def see_model(self, model: nn.Module, sliced_names: Collection[str]) -> None:
        if not self._expected:
            return
        named = parameter_names(model)
        self.slices = sum(names[0] in sliced_names for names in named.values())
        self.parameters = sum(self._is_cut(each) or names[0] in sliced_names for each, names in named.items())
        if self.slices and len(self._expected) == 1:
            self._used.update(self._expected)

    def see_inputs(self, call: Any) -> None:
        self.inputs = max(self.inputs, sum(self._is_cut(tensor) for _, tensor in tensors(call)))

    def unused_axis(self, sent_along: Collection[str] | None) -> str | None:
        """`sent_along` are the axes of the collectives in its calls, if those are known."""
        unused = [axis for axis in self._expected if axis not in self._used]
        if sent_along is None:
            return TP if TP in unused and not self.slices else None
        return next((axis for axis in unused if axis not in sent_along), None)

    def _is_cut(self, tensor: torch.Tensor) -> bool:
        own = axes_of(tensor, self._shape).intersection(self._expected)
        self._used |= own
        return bool(own)


@dataclass
class RecomputationEvidence:
    """Whether a block ran again in backward."""

    is_expected: bool = False
    recomputed: bool = False
    # Set by whoever runs the model.
    in_backward: bool = False

    def watch(self, block: nn.Module, is_traced: bool) -> None:
        """Watch a block that is about to be wrapped. In a traced one a hook would break the graph, so it gets none."""
        self.is_expected |= any(parameter.requires_grad for parameter in block.parameters())
        if not is_traced:
            block.register_forward_pre_hook(lambda *_: self.see_forward())

    def see_forward(self) -> None:
        self.recomputed |= self.in_backward

    @property
    def is_missing(self) -> bool:
        return self.is_expected and not self.recomputed


@dataclass
class DeviceEvidence:
    """What a lazy device, such as XLA, has executed."""

    name: str | None
    executions: int = 0
    # The operators that ran somewhere else.
    fallbacks: tuple[str, ...] = ()
    unproven: list[Unproven] = field(default_factory=list)

    def see_iteration(self, iteration: Iteration, executions: int, fallbacks: tuple[str, ...]) -> None:
        self.executions += executions
        self.fallbacks = fallbacks
        if not executions:
            self.unproven.append(Unproven("uncompiled", Message.NOTHING_EXECUTED.format(device=self.name), iteration))
