"""A device: the one interface behind which the CPU, GPUs and XLA differ."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from rankwise.internals.dynamo import backend_names
from rankwise.internals.modes import without_modes
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe


class Device:
    """The rank's own CPU or GPU."""

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @classmethod
    def validate(cls, recipe: Recipe) -> None:
        """Refuse a recipe that this device cannot run."""
        if not callable(recipe.backend) and recipe.backend not in backend_names():
            raise UsageError(f"unknown backend {recipe.backend!r}; torch has {', '.join(backend_names())}")

    def place(self, model: nn.Module) -> nn.Module:
        return model.to(self.torch_device)

    def seed(self, seed: int) -> None:
        """Seed a generator that `torch.manual_seed` does not reach."""

    def random_state(self) -> bytes:
        state = torch.cuda.get_rng_state() if self.torch_device.type == "cuda" else torch.get_rng_state()
        with without_modes():
            return state.numpy().tobytes()

    def without_autocast(self) -> AbstractContextManager[Any]:
        """The context for backward, which users call outside autocast. Inside it, float32 regions would be rounded."""
        return torch.autocast(self.torch_device.type, enabled=False)

    def finish_step(self) -> None:
        """Make the device start on all that it was given."""

    def synchronize(self) -> None:
        if self.torch_device.type == "cuda":
            torch.cuda.synchronize()

    def is_lost(self) -> bool:
        """Whether a kernel has failed, after which every CUDA call of this process does."""
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False

    def portable(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict in the form that torch.distributed.checkpoint can save."""
        return state

    def executions(self) -> int | None:
        """How many computations the device has run so far, if it could silently run none."""
        return None

    def fallbacks(self) -> tuple[str, ...]:
        """The operators that ran somewhere else."""
        return ()

    def draws_like_the_reference(self) -> bool:
        """Whether a seed gives the random numbers that the reference gets."""
        return True
