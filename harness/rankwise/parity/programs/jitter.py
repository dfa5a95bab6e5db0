"""Nudge numbers so that rounding falls differently. The nudge depends on the value alone, not on its shard."""

import torch

# The hash needs several times a tensor's memory, so a large one is taken in parts.
_CHUNK = 1 << 16


def _spread(values: torch.Tensor, salt: int) -> torch.Tensor:
    """A number in [0, 1) for each float32 value."""
    mixed = (values.view(torch.int32).long() & 0x7FFFFFFF) ^ (salt * 0x9E3779B1 & 0x7FFFFFFF)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D & 0x7FFFFFFF
    return (mixed >> 11).float() / 2**20


def _is_round(values: torch.Tensor) -> torch.Tensor:
    """Such as a mask's 1 or a bound of 0.5: these are meant exactly, and a fault may depend on that."""
    return values.frac() * 8 == (values.frac() * 8).round()


def jittered(tensor: torch.Tensor, salt: int, half_precision: bool) -> torch.Tensor:
    """Shrink each value by up to 0.1%, or 3% in half precision. Round numbers stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    flat = tensor.detach().reshape(-1)
    parts = [_jittered(part, salt, half_precision) for part in flat.split(_CHUNK)]
    return torch.cat(parts).view(tensor.shape)


def _jittered(tensor: torch.Tensor, salt: int, half_precision: bool) -> torch.Tensor:
    grid = torch.bfloat16 if half_precision else torch.float32
    values = tensor.detach().cpu().to(grid).float()
    moved = (values * (1 - (2**-5 if half_precision else 2**-10) * _spread(values, salt))).to(grid)
    return torch.where(_is_round(values), tensor.detach().cpu(), moved.to(tensor.dtype)).to(tensor.device)


def last_place_changed(tensor: torch.Tensor, half_precision: bool) -> torch.Tensor:
    """Each value moved by about one rounding error, up or down."""
    if not tensor.is_floating_point():
        return tensor
    values = tensor.detach().double()
    change = torch.finfo(torch.bfloat16 if half_precision else tensor.dtype).eps * (2 * _spread(values.float(), 1) - 1)
    return torch.where(_is_round(values), values, values * (1 + change)).to(tensor.dtype)
