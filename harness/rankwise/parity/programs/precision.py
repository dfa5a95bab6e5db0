"""Make the plain model compute in the dtypes that FSDP's mixed precision gives the sharded one."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rankwise.internals.distributed import MixedPrecision, plain_name
from rankwise.internals.modes import rounded
from rankwise.internals.trees import map_tensors

# A unit's name, and the position of a tensor among its inputs.
CastSite = tuple[str, int]
Cast = Callable[[CastSite, torch.Tensor, torch.dtype], torch.Tensor]


def lowered(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class Lowering:
    """Each unit's policy holds for its parameters, but for those in a unit further in. Buffers stay as they are."""

    units: Mapping[str, MixedPrecision] = field(default_factory=dict)
    # The recipe's own dtype, which the inputs and BatchNorm's statistics get too.
    overall: torch.dtype | None = None

    @property
    def is_in_effect(self) -> bool:
        return any(unit.parameters in (torch.bfloat16, torch.float16) for unit in self.units.values())

    def lower_statistics(self, model: nn.Module) -> None:
        """BatchNorm's kernels want statistics and weights in one dtype."""
        for module in model.modules():
            for buffer in module.buffers(recurse=False) if hasattr(module, "running_mean") else ():
                buffer.data = lowered(buffer.data, self.overall)

    def lower_parameters(self, model: nn.Module, keep: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for name, parameter in model.named_parameters() if self.units else ():
            owners = [unit for unit in self.units if not unit or plain_name(name).startswith(f"{unit}.")]
            if dtype := owners and self.units[max(owners, key=len)].parameters:
                parameter.data = keep(lowered(parameter.data, dtype))

    def add_casts(self, model: nn.Module, cast: Cast) -> None:
        modules = {plain_name(name): module for name, module in reversed(list(model.named_modules()))}
        for name, unit in self.units.items():
            if name in modules and unit.parameters and unit.casts_inputs:
                modules[name].register_forward_pre_hook(_input_hook(name, unit.parameters, cast), with_kwargs=True)
            if name in modules and unit.outputs:
                modules[name].register_forward_hook(_output_hook(unit.outputs))


def _input_hook(name: str, dtype: torch.dtype, cast: Cast) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
        positions = itertools.count()
        return map_tensors(lambda tensor: cast((name, next(positions)), tensor, dtype), (args, kwargs))

    return hook


def _output_hook(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda module, args, output: map_tensors(lambda tensor: lowered(tensor, dtype), output)


class Casts:
    """The working dtype's run makes the casts, and notes which of them lose anything. float64 can repeat those."""

    def __init__(self) -> None:
        self.lossy: set[CastSite] = set()

    def make(self, site: CastSite, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        result = lowered(tensor, dtype)
        if result is not tensor and not torch.equal(result.to(tensor.dtype), tensor):
            self.lossy.add(site)
        return result

    def imitate(self, site: CastSite, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return rounded(tensor, dtype) if site in self.lossy else tensor
