"""Record what torch's random functions return to the script outside the model, and replay it."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from rankwise.audit.agent.context import Context
from rankwise.audit.runs import First
from rankwise.audit.trace.events import TORCH, Draw, Site

# A larger draw makes a data set or a model, and not a batch.
_MAX_BYTES = 1 << 28
# Frames from here to the script's: `_site`, `draw`, and the wrapper.
_CALLER_DEPTH = 3


def draw(context: Context, name: str, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    site = _site(context, name, args, kwargs)
    if site is None:
        return original(*args, **kwargs)
    with context.other_draws.accounted_for((TORCH,)):
        values = original(*args, **kwargs)
    if type(values) is torch.Tensor and not values.is_meta and 0 < values.nbytes <= _MAX_BYTES:
        torch.compiler.disable(_record)(context, site, values)
    return values


def _site(context: Context, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site | None:
    """Where the script draws, or None if the draw makes no rows, as a sampler's or the model's own does not."""
    if not (context.process.is_reporting and context.process.progress.has_optimizer) or context.is_tracing():
        return None
    if context.in_forward or context.in_backward or context.loader.is_inside or context.in_optimizer:
        return None
    frame = sys._getframe(_CALLER_DEPTH)
    while frame.f_globals.get("__name__", "").startswith("torch.distributions") and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    if module.startswith(("torch.", "rankwise.")) or frame.f_code.co_filename.startswith("<eval"):
        return None
    arguments = (*args, kwargs.get("low"), kwargs.get("high"))
    bounds = tuple(each for each in arguments if isinstance(each, int)) if name.startswith("randint") else ()
    line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return Site(name, line, torch.is_grad_enabled(), bounds)


def _record(context: Context, site: Site, values: torch.Tensor) -> None:
    with context.own_work():
        stored = context.store.put(values, keep=isinstance(context.spec, First))
        replayed = context.replay.draw(site, values) if context.replay else None
        if replayed:
            values.data.copy_(replayed[1])
        context.activity.draws.append(Draw(site, stored, replayed[0] if replayed else None))
