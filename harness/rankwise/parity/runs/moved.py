"""Move a model's starting weights, so that gradients behind a layer of zeros are no longer zero."""

import functools
from dataclasses import replace

import torch

from rankwise.parity.case import Case


def move_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Add noise to each trainable weight: 2% of its size, or if it is all zero, a tenth of a usual start."""
    # A reproducer carries the source of this function.
    for number, weight in enumerate(model.parameters()):
        if type(weight) is torch.nn.Parameter and weight.requires_grad and weight.numel() and not weight.is_meta:
            values = weight.detach()
            size = values.abs().nan_to_num(0, 0).mean(dtype=torch.float32).item()
            spread = 0.02 * size or 0.1 / values.shape[1:].numel() ** 0.5
            noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(number), device="cpu")
            weight.data = values + (spread * noise).to(values)
    return model


def with_moved_weights(case: Case) -> Case:
    @functools.wraps(case.build)
    def build() -> torch.nn.Module:
        return move_weights(case.build())

    return replace(case, build=build)
