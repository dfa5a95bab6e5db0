"""DeepSpeed's ZeRO steps on flat partitions that are in no module. This reads and writes them as whole parameters.

Every function here is a collective. DeepSpeed is imported only if the script has imported it.
"""

import importlib
import math
import weakref
from typing import Any

import torch

# DeepSpeed's own guard against dividing by a norm of zero.
_CLIP_EPSILON = 1e-6
# Attributes of each parameter, for the step that is being taken.
_FACTOR = "_rankwise_gradient_factor"
_LOSS_SCALE = "_rankwise_loss_scale"


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def _utils() -> Any:
    return importlib.import_module("deepspeed.utils")


def _gathered(parameter: torch.Tensor, modifier_rank: int | None = None) -> Any:
    return importlib.import_module("deepspeed").zero.GatheredParameters(parameter, modifier_rank=modifier_rank)


def weight(parameter: torch.Tensor) -> torch.Tensor:
    """The master weight, or the parameter itself if it is frozen."""
    if parameter.requires_grad:
        master: torch.Tensor = _utils().safe_get_full_fp32_param(parameter)
        return master.clone()
    with _gathered(parameter):
        return parameter.detach().clone()


def set_weight(parameter: Any, values: torch.Tensor) -> None:
    if parameter.requires_grad and hasattr(parameter, "ds_id"):
        # `safe_set_full_fp32_param` fails where the last rank's partition is padded.
        group = parameter.ds_process_group
        own = _padded(parameter, values).chunk(group.size())[group.rank()]
        _utils().safe_set_local_fp32_param(parameter, own)
    elif parameter.requires_grad:
        _utils().safe_set_full_fp32_param(parameter, values)
    with _gathered(parameter, modifier_rank=0):
        parameter.data.copy_(values)


def gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """A parameter's gradient as the optimizer will get it: unscaled and clipped."""
    values = _utils().safe_get_full_grad(parameter)
    return None if values is None else values.float() * getattr(parameter, _FACTOR, 1.0)


def set_gradient(parameter: Any, values: torch.Tensor) -> None:
    """`values` are clipped already, so they are only scaled."""
    scaled = values * getattr(parameter, _LOSS_SCALE, 1.0)
    is_flat = hasattr(parameter, "ds_id") and parameter.grad is None
    _utils().safe_set_full_grad(parameter, _padded(parameter, scaled) if is_flat else scaled)


def _padded(parameter: Any, values: torch.Tensor) -> torch.Tensor:
    length = parameter.ds_tensor.ds_numel * parameter.ds_process_group.size()
    return torch.nn.functional.pad(values.flatten(), (0, length - values.numel()))


class Engine:
    """An engine that partitions its optimizer, in the form of a torch optimizer over the model's parameters."""

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)
        self.inner = engine.optimizer.optimizer
        self.state: dict[torch.Tensor, Any] = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        zero = self._engine.optimizer
        groups = next(
            getattr(zero, name) for name in ("bit16_groups", "bf16_groups", "fp16_groups") if hasattr(zero, name)
        )
        numbers = getattr(zero, "sub_group_to_group_id", range(len(groups)))
        return [{"params": own, "lr": self.inner.param_groups[numbers[i]]["lr"]} for i, own in enumerate(groups)]

    def prepare_step(self) -> bool:
        """Work out what the step will multiply the gradients by. False if they have overflowed."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        scale = float(getattr(self._engine.optimizer, "loss_scale", 1.0))
        gradients = map(_utils().safe_get_full_grad, parameters)
        norm = math.sqrt(sum(float(each.float().square().sum()) for each in gradients if each is not None)) / scale
        limit = self._engine.gradient_clipping()
        clipping = min(1.0, limit / (norm + _CLIP_EPSILON)) if limit and math.isfinite(norm) else 1.0
        for parameter in parameters:
            setattr(parameter, _FACTOR, clipping / scale)
            setattr(parameter, _LOSS_SCALE, scale)
        return math.isfinite(norm) or not self._engine.fp16_enabled()

    def full_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """The optimizer's state for one parameter, such as `exp_avg`."""
        state: dict[str, Any] = next(iter(self.inner.state.values()), {})
        names = [name for name, values in state.items() if isinstance(values, torch.Tensor) and values.ndim]
        return {name: _utils().safe_get_full_optimizer_state(parameter, name) for name in names}


# The module that has the engine's class, and the method that takes a step.
MODULE, STEP = "deepspeed.runtime.engine", "_take_model_step"


def partitions(engine: Any) -> bool:
    return hasattr(engine.optimizer, "optimizer") and any(map(is_partitioned, engine.module.parameters()))
