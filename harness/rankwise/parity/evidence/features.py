"""The evidence for tensor parallelism, for recomputation, and for a device that could leave its work to the CPU."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rankwise.internals.trees import tensors
from rankwise.parity.evidence.unproven import Unproven
from rankwise.parity.iterations import Iteration
from rankwise.parity.layout import TENSOR
from rankwise.parity.wording import Message


def is_on_tensor_axis(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and TENSOR in (tensor.device_mesh.mesh_dim_names or ())


@dataclass
class TensorParallelEvidence:
    """How many parameters and inputs are DTensors on the tp axis."""

    is_expected: bool
    parameters: int = 0
    inputs: int = 0

    def see_model(self, model: nn.Module) -> None:
        if self.is_expected:
            self.parameters = sum(map(is_on_tensor_axis, model.parameters()))

    def see_inputs(self, call: Any) -> None:
        if self.is_expected:
            self.inputs = max(self.inputs, sum(is_on_tensor_axis(tensor) for _, tensor in tensors(call)))

    @property
    def is_missing(self) -> bool:
        return self.is_expected and not (self.parameters or self.inputs)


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
