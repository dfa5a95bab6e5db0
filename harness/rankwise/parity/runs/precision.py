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
from rankwise.parity.world import World

# A unit's name, and the position of a tensor among its inputs.
CastSite = tuple[str, int]
Cast = Callable[[CastSite, torch.Tensor, torch.dtype], torch.Tensor]


def cast_floats(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class PrecisionPolicy:
    """The mixed precision of each FSDP unit, by name. A parameter follows the innermost unit that holds it."""

    units: Mapping[str, MixedPrecision] = field(default_factory=dict)
    # The recipe's own dtype, which the inputs and BatchNorm's statistics get too.
    overall: torch.dtype | None = None

    @property
    def is_low_precision(self) -> bool:
        return any(unit.parameters in (torch.bfloat16, torch.float16) for unit in self.units.values())

    def cast_statistics(self, model: nn.Module) -> None:
        """Cast BatchNorm's statistics, which its kernels want in the weights' dtype. Other buffers stay."""
        for module in model.modules():
            if hasattr(module, "running_mean"):
                for buffer in module.buffers(recurse=False):
                    buffer.data = cast_floats(buffer.data, self.overall)

    def cast_parameters(self, model: nn.Module, store: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for name, parameter in model.named_parameters():
            owners = [unit for unit in self.units if not unit or plain_name(name).startswith(f"{unit}.")]
            dtype = self.units[max(owners, key=len)].parameters if owners else None
            if dtype:
                parameter.data = store(cast_floats(parameter.data, dtype))

    def add_casts(self, model: nn.Module, cast: Cast) -> None:
        """Hook the casts of each unit's inputs and outputs onto the plain model."""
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
    return lambda module, args, output: map_tensors(lambda tensor: cast_floats(tensor, dtype), output)


class InputCasts:
    """FSDP's casts of each unit's inputs. The working reference makes them, and float64 emulates the lossy ones."""

    def __init__(self) -> None:
        self.lossy: set[CastSite] = set()

    def cast(self, site: CastSite, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        result = cast_floats(tensor, dtype)
        if result is not tensor and not torch.equal(result.to(tensor.dtype), tensor):
            self.lossy.add(site)
        return result

    def all_gather(self, world: World) -> None:
        """Add the casts that were lossy on any other rank. A collective."""
        self.lossy.update(*world.all_gather(set(self.lossy)))

    def emulate(self, site: CastSite, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return rounded(tensor, dtype) if site in self.lossy else tensor
