"""torch_xla as a device: lazy tensors in the parallel stage, and the openxla bridge in the compiled one."""

import importlib.util
import os
from typing import Any

import torch
from torch import nn

from rankwise.parity.runs.devices import Device
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe


class Xla(Device):
    """An XLA device. The references stay on the CPU."""

    def __init__(self, torch_device: torch.device) -> None:
        if os.environ.setdefault("PJRT_DEVICE", "CPU") != "TPU":
            os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Or torch_xla asks a cloud's metadata server.
        try:
            import torch_xla
            from torch_xla.debug import metrics
        except ImportError as error:
            raise UsageError(f"torch_xla fails to import; it needs the torch of its own version: {error}") from None
        self._xla = torch_xla
        self._metrics = metrics
        self._fallbacks: set[str] = set()
        # This has to come before the first backward on the CPU, when autograd counts its devices.
        super().__init__(torch_xla.device())

    @classmethod
    def validate(cls, recipe: Recipe) -> None:
        refused = {
            f"--mesh {recipe.mesh}": recipe.shape.world_size > 1 and "it runs on one rank",
            f"--backend {recipe.backend_name}": recipe.backend not in (None, "openxla") and "its backend is openxla",
            f"--dynamic {recipe.dynamic}": recipe.dynamic != "off" and "it compiles each shape",
            f"--ac {recipe.ac}": recipe.ac != "none" and "torch.utils.checkpoint does not know the device",
        }
        for option, reason in refused.items():
            if reason:
                raise UsageError(f"XLA cannot run {option}: {reason}")
        if importlib.util.find_spec("torch_xla") is None:
            raise UsageError("torch_xla is not installed; install rankwise's `xla` extra")

    def place(self, model: nn.Module) -> nn.Module:
        """Move the model, and restore its ties: moving to XLA makes new parameters."""
        names = dict(model.named_parameters(remove_duplicate=False))
        first = {parameter: name for name, parameter in model.named_parameters()}
        model.to(self.torch_device)
        for name, parameter in names.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first[parameter]))
        return model

    def seed(self, seed: int) -> None:
        self._xla.manual_seed(seed)

    def finish_step(self) -> None:
        self._xla.sync()

    def synchronize(self) -> None:
        self._xla.sync(wait=True)

    def portable(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in state.items()}

    def executions(self) -> int:
        # One sample of these is taken as a lazy graph, or one of the bridge's, is dispatched.
        samples = (self._metrics.metric_data(name) for name in ("TensorsGraphSize", "RunCachedGraphInputData"))
        return sum(data[0] for data in samples if data)

    def fallbacks(self) -> tuple[str, ...]:
        # The bridge clears the counters whenever it compiles.
        self._fallbacks.update(name for name in self._metrics.counter_names() if name.startswith("aten::"))
        return tuple(sorted(self._fallbacks))

    def draws_like_the_reference(self) -> bool:
        return False
